#include "graph/parameter_formats.h"

#include <algorithm>

#include "core/error.h"
#include "quant/blocks.h"

namespace lathe {

const RowFormats* row_formats_of(const Parameter& parameter) {
  if (!parameter.in_blocks()) return nullptr;
  std::vector<Segment> segments;
  int32_t orders = 0;
  int64_t rows = 0;
  for (const Piece& piece : parameter.pieces) {
    if (!piece.format || piece.row != rows || piece.cols != parameter.cols ||
        piece.cols % std::max(piece.format->width, kBlockWidth) != 0)
      fail("{} is not made of whole rows of blocks", piece.name);
    rows += piece.rows;
    Segment* last = segments.empty() ? nullptr : &segments.back();
    if (last && last->format == piece.format && last->order < 0 && !piece.reordered &&
        last->rows % kSegmentRowMultiple == 0) {
      last->rows += piece.rows;
    } else {
      segments.push_back({piece.format, piece.row, piece.rows, piece.reordered ? orders++ : -1});
    }
  }
  return RowFormats::of(segments);
}

}  // namespace lathe
