ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -I$(srcdir)/src $(VERBS_CPPFLAGS) $(UCX_CPPFLAGS) $(FMT_CFLAGS)
AM_CXXFLAGS = -std=c++20 -Wall -Wextra $(WERROR) -pthread -fno-semantic-interposition -fno-plt
AM_CFLAGS = -Wall -Wextra $(WERROR)
AM_LDFLAGS = -pthread $(UCX_LDFLAGS)

# UCX never unlinks a component, so its code must stay mapped.
plugindir = $(libdir)/skua
PLUGIN_LINK_FLAGS = $(AM_LDFLAGS) $(WITH_CORE) -module -shared -Wl,-z,nodelete -Wl,-z,defs -Wl,-rpath,'$$ORIGIN' \
	-export-symbols-regex '^(ucs_module_global_init|skua_verbs_probe)$$'

# What the plugins share: one copy of the settings, the counters and the GPU runtimes in a process.
plugin_LTLIBRARIES = libskuacore.la
libskuacore_la_SOURCES =
libskuacore_la_LDFLAGS = $(AM_LDFLAGS) -Wl,-z,nodelete -Wl,-Bsymbolic-functions
libskuacore_la_LIBADD = $(CORE_LIBS) $(ZLIB_LIBS) -ldl
CORE_LIBS = -luct -lucs -lucm $(FMT_LIBS)

# Hidden from libtool, which would add the build folder to the search path and link again to install.
WITH_CORE = -Wl,.libs/libskuacore.so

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
include src/loader/Makefile.inc
include src/api/Makefile.inc
include src/tools/Makefile.inc
include bench/Makefile.inc
include test/mpi/Makefile.inc
include test/wheel/Makefile.inc
include test/sim/Makefile.inc
include test/gtest/Makefile.inc
include test/abi/Makefile.inc
include test/fuzz/Makefile.inc

$(filter libuct_%,$(plugin_LTLIBRARIES)) libskua_api.la: libskuacore.la

# stage/ has the layout of an installation, for contrib/with-build.
.PHONY: stage-libraries
stage-libraries: $(plugin_LTLIBRARIES) $(lib_LTLIBRARIES) $(MODULE_FILES)
	@$(MKDIR_P) stage/lib/skua
	@for name in $(plugin_LTLIBRARIES:.la=.so.0); do \
	  cp -u --remove-destination .libs/$$name stage/lib/skua/$$(echo $$name | $(INSTALLED_NAME)) || exit; \
	done
	@cp -u --remove-destination $(MODULE_FILES) stage/lib/skua
	@$(call link_module_names,stage/lib/skua)
	@for la in $(lib_LTLIBRARIES) ; do cp -au --remove-destination .libs/$${la%.la}.so* stage/lib; done

all-local: stage-libraries $(bin_PROGRAMS) $(STAGED_TOOLS)
	@$(MKDIR_P) stage/bin
	@for program in $(bin_PROGRAMS) $(STAGED_TOOLS) ; do \
	  test ! -e .libs/$$program || program=.libs/$$program; cp -u --remove-destination $$program stage/bin; \
	done

clean-local:
	rm -rf stage modules fuzz variants

# For a cross compiler, which may have no libraries to link with.
.PHONY: objects
objects_of = $(foreach target,$(1),$($(subst .,_,$(target))_OBJECTS))
.SECONDEXPANSION:
objects: $$(call objects_of,$$(LTLIBRARIES) $$(bin_PROGRAMS))

# Nobody links against the plugins, and .la files only mislead those who link against libskua.
.PHONY: install-without-libtool-files
install-data-local: install-without-libtool-files
install-without-libtool-files: install-libLTLIBRARIES install-pluginLTLIBRARIES $(MODULE_FILES)
	cd '$(DESTDIR)$(libdir)' && rm -f $(lib_LTLIBRARIES)
	cd '$(DESTDIR)$(plugindir)' && rm -f $(plugin_LTLIBRARIES) $(plugin_LTLIBRARIES:.la=.so) && \
	  for name in $(plugin_LTLIBRARIES:.la=.so.0); do \
	    rm $$name && mv -f $$name.0.0 $$(echo $$name | $(INSTALLED_NAME)) || exit; \
	  done
	$(INSTALL_PROGRAM) $(MODULE_FILES) '$(DESTDIR)$(plugindir)'
	$(call link_module_names,$(DESTDIR)$(plugindir))

# Without the .la files, libtool does not know what it installed.
uninstall-hook:
	for name in $(lib_LTLIBRARIES:.la=.so) $(addprefix skua/,$(plugin_LTLIBRARIES:.la=.so) $(PLUGIN_NAMES:%=libskua_%.so)); do \
	  rm -f '$(DESTDIR)$(libdir)'/$$name '$(DESTDIR)$(libdir)'/$$name.[0-9]*; \
	done
	-rmdir '$(DESTDIR)$(plugindir)'

# The tarball has every file that git tracks, or, made from another tarball, all that that one had.
dist-hook:
	cd '$(srcdir)' && if test -e .git; then git ls-files -z; else \
	  find .ci .clang-* .gitignore README* bench contrib docs examples src test ! -type d ! -path '*/__pycache__/*' \
	    ! -path '*/.deps/*' ! -path '*/.libs/*' ! -name '*.o' ! -name '*.lo' ! -name .dirstamp -print0; \
	fi >'$(abs_builddir)/dist-files'
	tar -C '$(srcdir)' --null -T dist-files -cf - | tar -C '$(distdir)' --skip-old-files -xf -
	rm dist-files

AM_DISTCHECK_CONFIGURE_FLAGS = $(FOUND_WITH)
