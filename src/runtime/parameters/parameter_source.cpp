#include "runtime/parameters/parameter_source.h"

#include "core/error.h"
#include "ops/parameters/derive.h"
#include "quant/row_formats.h"

namespace lathe {

void ParameterSource::write_blocks(const Parameter& parameter, const Tensor& copy, Backend& backend) const {
  if (!blocks_) fail("{} is held in blocks, which its source cannot give", parameter.name());
  blocks_(parameter, [&](const BlockRows& rows) { write_block_rows(rows, copy, backend); });
}

void write_block_rows(const BlockRows& rows, const Tensor& weight, Backend& backend) {
  const Segment& segment = weight.formats->segment_of(rows.row);
  if ((segment.order >= 0) != (rows.column_order != nullptr))
    fail("blocks came in another order than was planned");
  if (rows.column_order && rows.row == segment.row) {
    backend.upload(static_cast<char*>(weight.data) + RowFormats::order_offset(segment.order, weight.cols),
                   rows.column_order, 4 * weight.cols);
  }
  if (weight.layout == Layout::plain)
    return backend.upload(plain_row(weight, rows.row), rows.blocks,
                          rows.rows * segment.format->row_bytes(weight.cols));
  if (!backend.is_host()) fail("{} cannot pack blocks from host memory", backend.name());
  const RowFormats present{{{segment.format, rows.row, rows.rows}}};
  Tensor from = Tensor::dense(const_cast<void*>(rows.blocks), weight.rows, weight.cols, DType::blocks);
  from.formats = &present;
  backend.run(DeriveOp{}, {from, weight});
}

}  // namespace lathe
