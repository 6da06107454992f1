#include "train/log/loss_curve.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/progress.h"

namespace lathe {
namespace {

using Point = LossSeries::Point;

constexpr size_t kMaxPoints = 2048;  // a few for each pixel
constexpr size_t kMaxDots = 60;
constexpr double kWidth = 800, kHeight = 480;
constexpr double kLeft = 70, kRight = kWidth - 40, kTop = 40, kBottom = kHeight - 55;

Point mean_of(const Point& a, const Point& b) {
  const double share = static_cast<double>(b.count) / static_cast<double>(a.count + b.count);
  return {std::lerp(a.step, b.step, share), std::lerp(a.loss, b.loss, share), a.count + b.count};
}

// Covers [least, most] with a few intervals of 1, 2 or 5 times a power of ten.
struct Axis {
  Axis(double least, double most, double finest, double from, double to) : from(from), to(to) {
    constexpr double kMaxIntervals = 7;
    const double wanted = std::max((most - least) / kMaxIntervals, finest);
    const double power = std::pow(10, std::floor(std::log10(wanted)));
    interval = power * (wanted <= power ? 1 : wanted <= 2 * power ? 2 : wanted <= 5 * power ? 5 : 10);
    first = std::floor(least / interval) * interval;
    intervals = std::max(static_cast<int>(std::ceil((most - first) / interval)), 1);
  }

  double tick(int index) const { return first + index * interval; }
  double pixel(double value) const { return std::lerp(from, to, (value - first) / (intervals * interval)); }

  double from, to;  // pixels
  double first = 0, interval = 0;
  int intervals = 0;
};

std::string label(double x, double y, const char* anchor, const std::string& text,
                  const char* colour = "#333333") {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' fill='{}'>{}</text>\n", x, y, anchor,
                     colour, text);
}

std::string grid_line(double x1, double y1, double x2, double y2) {
  return fmt::format("<path d='M{:.1f} {:.1f}L{:.1f} {:.1f}' stroke='#dddddd'/>\n", x1, y1, x2, y2);
}

std::string grid(const Axis& steps, const Axis& losses) {
  std::string svg;
  for (int i = 0; i <= steps.intervals; ++i) {
    const double x = steps.pixel(steps.tick(i));
    svg += grid_line(x, kTop, x, kBottom) +
           label(x, kBottom + 20, "middle", format_count(std::llround(steps.tick(i))));
  }
  for (int i = 0; i <= losses.intervals; ++i) {
    const double y = losses.pixel(losses.tick(i));
    svg +=
        grid_line(kLeft, y, kRight, y) + label(kLeft - 8, y + 4, "end", fmt::format("{:g}", losses.tick(i)));
  }
  return svg + label((kLeft + kRight) / 2, kHeight - 12, "middle", "step");
}

std::string plot(const std::vector<Point>& points, const Axis& steps, const Axis& losses,
                 const char* colour) {
  std::string line, dots;
  for (const Point& point : points) {
    const double x = steps.pixel(point.step), y = losses.pixel(point.loss);
    line += fmt::format("{:.1f},{:.1f} ", x, y);
    if (points.size() <= kMaxDots)
      dots += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'/>\n", x, y, colour);
  }
  if (points.size() < 2) return dots;
  return fmt::format("<polyline fill='none' stroke='{}' stroke-width='1.5' points='{}'/>\n", colour, line) +
         dots;
}

}  // namespace

void LossSeries::add(int64_t step, double loss) {
  if (!std::isfinite(loss)) return;
  const Point point{static_cast<double>(step), loss, 1};
  if (!points_.empty() && points_.back().count < per_point_) {
    points_.back() = mean_of(points_.back(), point);
    return;
  }
  if (points_.size() == kMaxPoints) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) points_[i] = mean_of(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMaxPoints / 2);
    per_point_ *= 2;
  }
  points_.push_back(point);
}

std::string loss_curve_svg(const LossSeries& training, const LossSeries& validation) {
  double last_step = 0, least = std::numeric_limits<double>::infinity(), most = -least;
  for (const LossSeries* series : {&training, &validation}) {
    for (const Point& point : series->points()) {
      last_step = std::max(last_step, point.step);
      least = std::min(least, point.loss);
      most = std::max(most, point.loss);
    }
  }
  if (least > most) least = most = 0;
  const Axis steps(0, last_step, 1, kLeft, kRight);
  const Axis losses(least, most, std::max(std::abs(most), 1.0) * 1e-3, kBottom, kTop);

  constexpr const char* kBlue = "#1f6fb4";
  constexpr const char* kOrange = "#d95f02";
  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
      "font-family='sans-serif' font-size='13'>\n<rect width='{0}' height='{1}' fill='white'/>\n",
      kWidth, kHeight);
  svg += grid(steps, losses) + plot(training.points(), steps, losses, kBlue) +
         plot(validation.points(), steps, losses, kOrange) +
         label(kLeft, kTop - 14, "start", "training loss", kBlue);
  if (!validation.points().empty()) svg += label(kLeft + 110, kTop - 14, "start", "validation loss", kOrange);
  return svg + "</svg>\n";
}

}  // namespace lathe
