# With -I, the script bench/compare would stand in for the standard header <compare>.
BENCH_CPPFLAGS = $(AM_CPPFLAGS) -iquote $(srcdir)/bench

noinst_LTLIBRARIES += libbenchmemory.la
libbenchmemory_la_CPPFLAGS = $(BENCH_CPPFLAGS) $(CUDA_CPPFLAGS) $(HIP_CPPFLAGS) $(KFD_CPPFLAGS)
libbenchmemory_la_LIBADD = -ldl
libbenchmemory_la_SOURCES = \
	bench/memory/allocator.h \
	bench/memory/buffer.cc bench/memory/buffer.h \
	bench/memory/compute_load.h \
	bench/memory/pattern.cc bench/memory/pattern.h
if HAVE_CUDA
libbenchmemory_la_SOURCES += bench/memory/cuda.cc bench/memory/cuda_driver.h bench/memory/cuda_load.cc
endif
if HAVE_HIP
libbenchmemory_la_SOURCES += bench/memory/hip.cc
endif

if HAVE_TOOLS
bin_PROGRAMS += skua_perftest
skua_perftest_CPPFLAGS = $(BENCH_CPPFLAGS)
skua_perftest_LDADD = libbenchmemory.la -lucp -lucs $(FMT_LIBS)
skua_perftest_SOURCES = \
	bench/perftest/control.cc bench/perftest/control.h \
	bench/perftest/exchange.cc bench/perftest/exchange.h \
	bench/perftest/link.cc bench/perftest/link.h \
	bench/perftest/local_peer.cc bench/perftest/local_peer.h \
	bench/perftest/main.cc \
	bench/perftest/meter.cc bench/perftest/meter.h \
	bench/perftest/options.cc bench/perftest/options.h \
	bench/perftest/plan.h \
	bench/perftest/report.cc bench/perftest/report.h \
	bench/perftest/route_bytes.h \
	bench/perftest/session.cc bench/perftest/session.h \
	bench/perftest/slots.cc bench/perftest/slots.h \
	bench/perftest/watchdog.cc bench/perftest/watchdog.h
endif

if HAVE_CUDA
noinst_PROGRAMS += skua_limits
STAGED_TOOLS += skua_limits
skua_limits_CPPFLAGS = $(BENCH_CPPFLAGS) $(CUDA_CPPFLAGS)
skua_limits_LDADD = libbenchmemory.la
skua_limits_SOURCES = bench/limits/main.cc
endif

noinst_LTLIBRARIES += libbenchgrid.la
libbenchgrid_la_CPPFLAGS = $(BENCH_CPPFLAGS) $(CUDA_CPPFLAGS)
libbenchgrid_la_LIBADD = libbenchmemory.la
libbenchgrid_la_SOURCES = \
	bench/grid/payload.cc bench/grid/payload.h \
	bench/grid/serve.cc \
	bench/grid/team.cc bench/grid/team.h \
	bench/grid/work.cc bench/grid/work.h
if HAVE_CUDA
libbenchgrid_la_SOURCES += bench/grid/kernel.cc
endif

noinst_PROGRAMS += skua_grid
STAGED_TOOLS += skua_grid
skua_grid_CPPFLAGS = $(BENCH_CPPFLAGS)
skua_grid_LDADD = libbenchgrid.la -lucp -lucs
skua_grid_SOURCES = bench/grid/kv.cc bench/grid/limit.cc bench/grid/main.cc

# These have no run-time path and no copy relocations: bench/compare chooses their Open MPI and UCC.
GRID_PREFIX ?= $(SKUA_DEPS)/openmpi
GRID_TOOLS = $(patsubst lib%.so,skua_grid_%,$(notdir $(wildcard $(GRID_PREFIX)/lib/libmpi.so $(GRID_PREFIX)/lib/libucc.so)))
GRID_LINT_CPPFLAGS = -idirafter $(GRID_PREFIX)/include
STAGED_TOOLS += $(GRID_TOOLS)
CLEANFILES = $(GRID_TOOLS)
skua_grid_%: $(srcdir)/bench/grid/%.cc libbenchgrid.la
	$(AM_V_GEN)$(CXX) $(BENCH_CPPFLAGS) -isystem $(GRID_PREFIX)/include $(AM_CXXFLAGS) $(CXXFLAGS) -fPIC $< \
	  $(LDFLAGS) .libs/libbenchgrid.a $(GRID_PREFIX)/lib/lib$*.so -Wl,--allow-shlib-undefined -ldl -o $@

EXTRA_DIST += bench/compare bench/grid/mpi.cc bench/grid/ucc.cc $(addprefix bench/comparison/,cases.py cells.py grid.py grid_report.py verdicts.py \
	grid_options.py jobs.py markdown.py parts.py plot.py report.py results.py tools.py)
dist_man_MANS += docs/man/skua_perftest.1

check_LTLIBRARIES += libskuatamper.la
libskuatamper_la_SOURCES = test/perftest/tamper.cc
libskuatamper_la_LDFLAGS = -module -avoid-version -rpath $(abs_builddir)
libskuatamper_la_LIBADD = -ldl

noinst_LTLIBRARIES += libbenchtransport.la
libbenchtransport_la_CPPFLAGS = $(BENCH_CPPFLAGS)
libbenchtransport_la_SOURCES = bench/transport/side.cc bench/transport/side.h

if HAVE_VERBS
noinst_PROGRAMS += skua_messages
STAGED_TOOLS += skua_messages
skua_messages_CPPFLAGS = $(BENCH_CPPFLAGS)
skua_messages_LDADD = libbenchtransport.la -lucp -luct -lucs
skua_messages_SOURCES = bench/instructions/main.cc
endif
EXTRA_DIST += bench/count-instructions

check_PROGRAMS += skua_host_cost
skua_host_cost_CPPFLAGS = $(BENCH_CPPFLAGS)
skua_host_cost_LDFLAGS = $(AM_LDFLAGS) -no-install
skua_host_cost_LDADD = libbenchmemory.la libbenchtransport.la -lucp -luct -lucs
skua_host_cost_SOURCES = bench/host_cost/main.cc

if HAVE_TESTS
check_PROGRAMS += skua_micro
skua_micro_CPPFLAGS = $(BENCH_CPPFLAGS) $(BENCHMARK_CFLAGS)
skua_micro_LDFLAGS = $(AM_LDFLAGS) -no-install
skua_micro_LDADD = libbenchmemory.la libbenchtransport.la libskuacore.la $(CORE_LIBS) $(BENCHMARK_LIBS)
skua_micro_SOURCES = \
	bench/micro/cache.cc \
	bench/micro/detection.cc \
	bench/micro/harness.cc bench/micro/harness.h \
	bench/micro/idle.cc \
	bench/micro/runtime.cc \
	bench/micro/staging.cc
endif
