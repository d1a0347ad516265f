plugin_LTLIBRARIES += libskua_api.la
libskua_api_la_SOURCES = src/api/skua.cc
libskua_api_la_LIBADD = $(CORE_LIBS)
libskua_api_la_LDFLAGS = $(AM_LDFLAGS) $(WITH_CORE) -Wl,-z,nodelete -Wl,-z,defs -Wl,-rpath,'$$ORIGIN'

lib_LTLIBRARIES += libskua.la
libskua_la_SOURCES = src/api/loader.cc
libskua_la_LDFLAGS = -Wl,--as-needed,.libs/libskuapreload.so -Wl,--version-script=$(srcdir)/src/api/skua.map \
	-Wl,-z,nodelete -Wl,-z,defs -Wl,-rpath,'$$ORIGIN/skua'
EXTRA_libskua_la_DEPENDENCIES = src/api/skua.map libskuapreload.la
include_HEADERS = src/api/skua.h
EXTRA_DIST += src/api/skua.map src/api/skua.pc.in examples/explain_route.c

# $(call write_pc,LIBDIR,INCLUDEDIR,FILE)
write_pc = sed -e 's|[@]libdir@|$(1)|' -e 's|[@]includedir@|$(2)|' -e 's|[@]version@|$(VERSION)|' \
	$(srcdir)/src/api/skua.pc.in >$(3)

# Written at install time, since `make install prefix=...` may change the folders.
install-data-local:
	$(MKDIR_P) '$(DESTDIR)$(libdir)/pkgconfig'
	$(call write_pc,$(libdir),$(includedir),'$(DESTDIR)$(libdir)/pkgconfig/skua.pc')
	chmod 644 '$(DESTDIR)$(libdir)/pkgconfig/skua.pc'

uninstall-local:
	rm -f '$(DESTDIR)$(libdir)/pkgconfig/skua.pc'

all-local: stage/lib/pkgconfig/skua.pc
stage/lib/pkgconfig/skua.pc: src/api/skua.pc.in Makefile
	@$(MKDIR_P) $(@D)
	$(AM_V_GEN)$(call write_pc,$(abs_builddir)/stage/lib,$(abs_srcdir)/src/api,$@)
