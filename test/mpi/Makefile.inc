# One test program for each MPI that contrib/deps has installed.
SKUA_DEPS ?= $(HOME)/.cache/skua
MPI_FOUND = $(wildcard $(SKUA_DEPS)/openmpi/include/mpi.h $(SKUA_DEPS)/mpich/include/mpi.h)
MPI_CHECKS = $(MPI_FOUND:$(SKUA_DEPS)/%/include/mpi.h=mpi-check-%)
MPI_LINT_CPPFLAGS = -idirafter $(SKUA_DEPS)/mpich/include

EXTRA_DIST += test/mpi/check.cc test/mpi/exchange.py test/mpi/jobs.sh test/mpi/ucc_allreduce.cc \
	test/mpi/windows.py
check_SCRIPTS = $(MPI_CHECKS)
MOSTLYCLEANFILES = $(MPI_CHECKS)
mpi-check-%: $(srcdir)/test/mpi/check.cc libbenchmemory.la
	$(AM_V_GEN)$(CXX) $(BENCH_CPPFLAGS) -isystem $(SKUA_DEPS)/$*/include $(AM_CXXFLAGS) $(CXXFLAGS) -O0 $< \
	  $(LDFLAGS) .libs/libbenchmemory.a $(SKUA_DEPS)/$*/lib/libmpi.so -Wl,--allow-shlib-undefined \
	  -Wl,-rpath,$(SKUA_DEPS)/$*/lib -ldl -o $@

UCC_PREFIX = $(SKUA_DEPS)/openmpi
MPI_CHECKS += $(if $(wildcard $(UCC_PREFIX)/lib/libucc.so),ucc-allreduce)
ucc-allreduce: $(srcdir)/test/mpi/ucc_allreduce.cc libbenchmemory.la
	$(AM_V_GEN)$(CXX) $(BENCH_CPPFLAGS) -isystem $(UCC_PREFIX)/include $(AM_CXXFLAGS) $(CXXFLAGS) -O0 $< \
	  $(LDFLAGS) .libs/libbenchmemory.a $(UCC_PREFIX)/lib/libmpi.so $(UCC_PREFIX)/lib/libucc.so \
	  -Wl,--allow-shlib-undefined -Wl,-rpath,$(UCC_PREFIX)/lib -ldl -o $@
