#include "md/cuda/kernel_source.h"

namespace skua::md::cuda::kernel {
namespace {

// The text below spells these numbers out.
static_assert(kThreads == 256 && kTileBytes == 16384 && kCounters == 4096);
static_assert(sizeof(Piece) == 24 && sizeof(Header) == 24 && offsetof(Header, counter) == 16);
static_assert(kCopied == 1 && kSkipped == 2);
static_assert(offsetof(Status, started) == 4 && offsetof(Status, cancelled) == 8);

constexpr const char* kPreamble = R"(
.version 6.3
.target sm_75
.address_size 64
// Each pair: the blocks that have finished, and the outcome of a cancellable launch (3 while it is open).
.global .align 4 .u32 counters[8192];
)";

constexpr const char* kBody = R"(
.maxntid 256, 1, 1
{
  .shared .align 8 .u64 piece[3];
  .shared .align 4 .u32 outcome;
  .reg .pred p, edge, has<4>, by_two, by_one;
  .reg .u32 thread, part, parts, n, m, bits, byte, w<16>;
  .reg .u64 status, counter, table, to, from, length, skew, margin, head, body, edge_to, at, stride, x, y;

  mov.u32 thread, %tid.x;
  mov.u32 part, %ctaid.y;
  mov.u32 parts, %nctaid.y;
  ld.param.u64 status, [batch];
  ld.param.u32 n, [batch + 16];
  mov.u64 counter, counters;
  mad.wide.u32 counter, n, 8, counter;

  // The first block to start asks the host whether the launch is still wanted, and tells the others: reads of
  // one word across the bus would take a microsecond each.
  setp.ne.u32 p, thread, 0;
  @p bra FETCH;
  mov.u32 n, 1;
  ld.param.u32 m, [batch + 20];
  setp.eq.u32 p, m, 0;
  @p bra DECIDED;
  atom.relaxed.gpu.global.cas.b32 n, [counter + 4], 0, 3;
  setp.ne.u32 p, n, 0;
  @p bra AWAIT;
  st.volatile.global.u32 [status + 4], m;
  fence.sc.sys;
  ld.volatile.global.u32 n, [status + 8];
  add.u32 n, n, 1;
  st.volatile.global.u32 [counter + 4], n;
AWAIT:
  setp.ne.u32 p, n, 3;
  @p bra DECIDED;
  ld.volatile.global.u32 n, [counter + 4];
  bra AWAIT;
DECIDED:
  st.shared.u32 [outcome], n;

  // Meanwhile threads 32 to 34 fetch the piece, in one read across the bus.
FETCH:
  sub.u32 n, thread, 32;
  setp.ge.u32 p, n, 3;
  @p bra SPLIT;
  mov.u32 m, %ctaid.x;
  mad.lo.u32 m, m, 3, n;
  ld.param.u64 table, [batch + 8];
  setp.ne.u64 p, table, 0;
  mad.wide.u32 at, m, 8, table;
  @p ld.volatile.global.u64 x, [at];
  mov.u64 at, batch;
  mad.wide.u32 at, m, 8, at;
  @!p ld.param.u64 x, [at + 24];
  mov.u64 at, piece;
  mad.wide.u32 at, n, 8, at;
  st.shared.u64 [at], x;

  // The body is stored as aligned vectors of 16 bytes. Where the source is skewed against those, a margin at
  // both ends keeps the aligned loads inside it. Head and tail have under 32 bytes each.
SPLIT:
  bar.sync 0;
  ld.shared.u32 n, [outcome];
  setp.ne.u32 p, n, 1;
  @p bra FINISH;
  ld.shared.u64 to, [piece];
  ld.shared.u64 from, [piece + 8];
  ld.shared.u64 length, [piece + 16];
  sub.u64 skew, from, to;
  and.b64 skew, skew, 15;
  setp.ne.u64 p, skew, 0;
  selp.u64 margin, 16, 0, p;
  neg.s64 head, to;
  and.b64 head, head, 15;
  add.u64 head, head, margin;
  min.u64 head, head, length;
  sub.u64 body, length, head;
  min.u64 margin, margin, body;
  sub.u64 body, body, margin;
  and.b64 body, body, -16;

  // In part 0, a thread of the first warp takes a byte of the head, and one of the others a byte of the tail.
  cvt.u64.u32 at, thread;
  add.u64 x, head, body;
  add.u64 x, x, at;
  sub.u64 x, x, 32;
  setp.lt.u32 p, thread, 32;
  selp.u64 at, at, x, p;
  selp.u64 y, head, length, p;
  setp.eq.u32 edge, part, 0;
  setp.lt.and.u64 edge, at, y, edge;
  add.u64 edge_to, to, at;
  add.u64 x, from, at;
  @edge ld.global.u8 byte, [x];

  add.u64 to, to, head;
  add.u64 from, from, head;
  setp.ne.u64 p, skew, 0;
  @p bra SKEWED;

  mad.lo.u32 n, part, 1024, thread;
  mul.wide.u32 at, n, 16;
  mul.wide.u32 stride, parts, 16384;
TILE:
  sub.s64 x, body, at;
  setp.gt.s64 has0, x, 0;
  @!has0 bra EDGE;
  setp.gt.s64 has1, x, 4096;
  setp.gt.s64 has2, x, 8192;
  setp.gt.s64 has3, x, 12288;
  add.u64 x, from, at;
  add.u64 y, to, at;
  ld.global.cg.v4.u32 {w0, w1, w2, w3}, [x];
  @has1 ld.global.cg.v4.u32 {w4, w5, w6, w7}, [x + 4096];
  @has2 ld.global.cg.v4.u32 {w8, w9, w10, w11}, [x + 8192];
  @has3 ld.global.cg.v4.u32 {w12, w13, w14, w15}, [x + 12288];
  st.global.v4.u32 [y], {w0, w1, w2, w3};
  @has1 st.global.v4.u32 [y + 4096], {w4, w5, w6, w7};
  @has2 st.global.v4.u32 [y + 8192], {w8, w9, w10, w11};
  @has3 st.global.v4.u32 [y + 12288], {w12, w13, w14, w15};
  add.u64 at, at, stride;
  bra TILE;

  // Each vector is cut from two aligned ones: shifted by two words, by one, and by up to three bytes.
SKEWED:
  sub.u64 from, from, skew;
  cvt.u32.u64 n, skew;
  setp.ge.u32 by_two, n, 8;
  and.b32 m, n, 4;
  setp.ne.u32 by_one, m, 0;
  and.b32 bits, n, 3;
  shl.b32 bits, bits, 3;
  mad.lo.u32 n, part, 256, thread;
  mul.wide.u32 at, n, 16;
  mul.wide.u32 stride, parts, 4096;
VECTOR:
  setp.ge.u64 p, at, body;
  @p bra EDGE;
  add.u64 x, from, at;
  add.u64 y, to, at;
  ld.global.v4.u32 {w0, w1, w2, w3}, [x];
  ld.global.v4.u32 {w4, w5, w6, w7}, [x + 16];
  selp.b32 w0, w2, w0, by_two;
  selp.b32 w1, w3, w1, by_two;
  selp.b32 w2, w4, w2, by_two;
  selp.b32 w3, w5, w3, by_two;
  selp.b32 w4, w6, w4, by_two;
  selp.b32 w5, w7, w5, by_two;
  selp.b32 w0, w1, w0, by_one;
  selp.b32 w1, w2, w1, by_one;
  selp.b32 w2, w3, w2, by_one;
  selp.b32 w3, w4, w3, by_one;
  selp.b32 w4, w5, w4, by_one;
  shf.r.wrap.b32 w0, w0, w1, bits;
  shf.r.wrap.b32 w1, w1, w2, bits;
  shf.r.wrap.b32 w2, w2, w3, bits;
  shf.r.wrap.b32 w3, w3, w4, bits;
  st.global.v4.u32 [y], {w0, w1, w2, w3};
  add.u64 at, at, stride;
  bra VECTOR;

EDGE:
  @edge st.global.u8 [edge_to], byte;

  // The barrier and the counter order every block's stores before the last block's system fence. The counter
  // wraps to 0 for the next launch.
FINISH:
  bar.sync 0;
  setp.ne.u32 p, thread, 0;
  @p ret;
  mov.u32 m, %nctaid.x;
  mad.lo.u32 m, m, parts, -1;
  setp.eq.u32 p, m, 0;
  @p bra REPORT;
  fence.acq_rel.gpu;
  atom.relaxed.gpu.global.inc.u32 n, [counter], m;
  setp.ne.u32 p, n, m;
  @p ret;
REPORT:
  fence.acq_rel.sys;
  mov.u32 n, 0;
  st.volatile.global.u32 [counter + 4], n;
  ld.shared.u32 n, [outcome];
  st.volatile.global.u32 [status], n;
  ret;
}
)";

}  // namespace

std::string source() {
  std::string text = kPreamble;
  for (const std::size_t pieces : kInlinePieces) {
    text += ".visible .entry " + entry_name(pieces) + "(.param .align 8 .b8 batch[" +
            std::to_string(sizeof(Header) + pieces * sizeof(Piece)) + "])" + kBody;
  }
  return text;
}

}  // namespace skua::md::cuda::kernel
