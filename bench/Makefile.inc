BENCH_CPPFLAGS = $(AM_CPPFLAGS) -I$(srcdir)/bench

noinst_LTLIBRARIES += libbenchmemory.la
libbenchmemory_la_CPPFLAGS = $(BENCH_CPPFLAGS) $(CUDA_CPPFLAGS) $(HIP_CPPFLAGS)
libbenchmemory_la_LIBADD = -ldl
libbenchmemory_la_SOURCES = \
	bench/memory/allocator.h \
	bench/memory/buffer.cc bench/memory/buffer.h \
	bench/memory/pattern.cc bench/memory/pattern.h
if HAVE_CUDA
libbenchmemory_la_SOURCES += bench/memory/cuda.cc
endif
if HAVE_HIP
libbenchmemory_la_SOURCES += bench/memory/hip.cc
endif
