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

// Maps values to pixels. The first and the last tick are its ends.
struct Axis {
  std::vector<double> ticks;
  bool is_logarithmic = false;
  double from = 0, to = 0;  // pixels

  // A value below a logarithmic axis, such as 0, lies on its end.
  double pixel(double value) const {
    const double least = ticks.front(), most = ticks.back();
    return std::lerp(from, to,
                     is_logarithmic ? std::log(std::max(value, least) / least) / std::log(most / least)
                                    : (value - least) / (most - least));
  }
};

// Covers [least, most] with a few intervals of 1, 2 or 5 times a power of ten.
std::vector<double> linear_ticks(double least, double most, double finest) {
  constexpr double kMaxIntervals = 7;
  const double wanted = std::max((most - least) / kMaxIntervals, finest);
  const double power = std::pow(10, std::floor(std::log10(wanted)));
  const double interval = power * (wanted <= power       ? 1
                                   : wanted <= 2 * power ? 2
                                   : wanted <= 5 * power ? 5
                                                         : 10);
  const double first = std::floor(least / interval);
  std::vector<double> ticks = {first * interval};
  while (ticks.size() < 2 || ticks.back() < most)
    ticks.push_back((first + static_cast<double>(ticks.size())) * interval);
  return ticks;
}

// Covers [least, most] with powers of ten, and with 2 and 5 times each where there is room.
std::vector<double> logarithmic_ticks(double least, double most) {
  const bool has_room = most / least <= 1e4;
  std::vector<double> ticks;
  for (int power = static_cast<int>(std::floor(std::log10(least))); ticks.empty() || ticks.back() < most;
       ++power) {
    for (const int factor : {1, 2, 5}) {
      const double tick = factor * std::pow(10, power);
      if (factor > 1 && (!has_room || ticks.back() >= most)) break;
      if (tick <= least) ticks.clear();
      ticks.push_back(tick);
    }
  }
  return ticks;
}

Axis loss_axis(const std::vector<Point>& points) {
  constexpr double kWidestLinearRatio = 20, kWidestRatio = 1e12;
  double least = points.empty() ? 0 : points.front().loss, most = least;
  double least_positive = std::numeric_limits<double>::infinity();
  for (const Point& point : points) {
    least = std::min(least, point.loss);
    most = std::max(most, point.loss);
    if (point.loss > 0) least_positive = std::min(least_positive, point.loss);
  }
  if (least >= 0 && most > kWidestLinearRatio * least_positive)
    return {logarithmic_ticks(std::max(least_positive, most / kWidestRatio), most), true, kBottom, kTop};
  const double scale = std::max(std::abs(least), std::abs(most));
  return {linear_ticks(least, most, scale > 0 ? scale * 1e-3 : 1), false, kBottom, kTop};
}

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
  for (const double tick : steps.ticks) {
    const double x = steps.pixel(tick);
    svg +=
        grid_line(x, kTop, x, kBottom) + label(x, kBottom + 20, "middle", format_count(std::llround(tick)));
  }
  for (const double tick : losses.ticks) {
    const double y = losses.pixel(tick);
    svg += grid_line(kLeft, y, kRight, y) + label(kLeft - 8, y + 4, "end", fmt::format("{:g}", tick));
  }
  if (losses.is_logarithmic) svg += label(8, kHeight - 12, "start", "log scale");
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

// A dashed line, with a ring and the loss if validation ran at that step.
std::string mark_best(int64_t step, const LossSeries& validation, const Axis& steps, const Axis& losses) {
  constexpr const char* kGreen = "#1b7837";
  const double x = steps.pixel(static_cast<double>(step));
  std::string svg =
      fmt::format("<path d='M{:.1f} {}V{}' stroke='{}' stroke-dasharray='5 4'/>\n", x, kTop, kBottom, kGreen);
  std::string text = "best step " + format_count(step);
  std::vector<Point> known = validation.points();
  if (validation.lowest()) known.insert(known.begin(), *validation.lowest());
  const auto point = std::find_if(known.begin(), known.end(), [&](const Point& candidate) {
    return candidate.count == 1 && std::llround(candidate.step) == step;
  });
  if (point != known.end()) {
    svg += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='7' fill='none' stroke='{}' stroke-width='2'/>\n",
                       x, losses.pixel(point->loss), kGreen);
    text += fmt::format(", validation loss {:.4g}", point->loss);
  }
  return svg + label(kRight, kTop - 14, "end", text, kGreen);
}

}  // namespace

void LossSeries::add(int64_t step, double loss) {
  if (!std::isfinite(loss)) return;
  const Point point{static_cast<double>(step), loss, 1};
  if (!lowest_ || loss < lowest_->loss) lowest_ = point;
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

std::string loss_curve_svg(const LossSeries& training, const LossSeries& validation,
                           std::optional<int64_t> best_step) {
  std::vector<Point> points = training.points();
  points.insert(points.end(), validation.points().begin(), validation.points().end());
  if (const std::optional<Point>& lowest = validation.lowest()) {
    points.push_back(*lowest);
    if (!best_step) best_step = std::llround(lowest->step);
  }
  auto last_step = static_cast<double>(best_step.value_or(0));
  for (const Point& point : points) last_step = std::max(last_step, point.step);
  const Axis steps{linear_ticks(0, last_step, 1), false, kLeft, kRight};
  const Axis losses = loss_axis(points);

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
  if (best_step) svg += mark_best(*best_step, validation, steps, losses);
  return svg + "</svg>\n";
}

}  // namespace lathe
