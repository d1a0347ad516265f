ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -I$(srcdir)/src $(VERBS_CPPFLAGS) $(UCX_CPPFLAGS) $(FMT_CFLAGS)
AM_CXXFLAGS = -std=c++20 -Wall -Wextra $(WERROR) -pthread -fno-semantic-interposition -fno-plt
AM_CFLAGS = -Wall -Wextra $(WERROR)
AM_LDFLAGS = -pthread $(UCX_LDFLAGS)

# UCX never unlinks a component, so its code must stay mapped.
plugindir = $(libdir)/skua
PLUGIN_LINK_FLAGS = $(AM_LDFLAGS) -module -shared -Wl,-z,nodelete -Wl,-z,defs -Wl,-rpath,'$$ORIGIN' \
	-export-symbols-regex '^ucs_module_global_init$$'

# What the plugins share: one copy of the settings, the counters and the GPU runtimes in a process.
plugin_LTLIBRARIES = libskuacore.la
libskuacore_la_SOURCES =
libskuacore_la_LDFLAGS = $(AM_LDFLAGS) -Wl,-z,nodelete -Wl,-Bsymbolic-functions
libskuacore_la_LIBADD = $(CORE_LIBS) $(ZLIB_LIBS) -ldl
CORE_LIBS = -luct -lucs -lucm $(FMT_LIBS)

bin_PROGRAMS =
noinst_PROGRAMS =
STAGED_TOOLS =
check_PROGRAMS =
lib_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
dist_man_MANS =
EXTRA_DIST = LICENSE

include src/base/Makefile.inc
include src/base/host/Makefile.inc
include src/md/Makefile.inc
include src/tl/Makefile.inc
include src/api/Makefile.inc
include src/tools/Makefile.inc
include bench/Makefile.inc
include test/mpi/Makefile.inc
include test/sim/Makefile.inc
include test/gtest/Makefile.inc

# stage/ has the layout of an installation, for contrib/with-build.
.PHONY: stage-libraries
stage-libraries: $(plugin_LTLIBRARIES) $(lib_LTLIBRARIES)
	@$(MKDIR_P) stage/lib/skua
	@for la in $(plugin_LTLIBRARIES); do cp -u --remove-destination .libs/$${la%.la}.so.0 stage/lib/skua; done
	@for la in $(lib_LTLIBRARIES) ; do cp -au --remove-destination .libs/$${la%.la}.so* stage/lib; done

all-local: stage-libraries $(bin_PROGRAMS) $(STAGED_TOOLS)
	@$(MKDIR_P) stage/bin
	@for program in $(bin_PROGRAMS) $(STAGED_TOOLS) ; do \
	  test ! -e .libs/$$program || program=.libs/$$program; cp -u --remove-destination $$program stage/bin; \
	done

clean-local:
	rm -rf stage
