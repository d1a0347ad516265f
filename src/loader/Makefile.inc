# None of these is linked to UCX, or it would bring a second one into a process whose UCX has other names.
plugin_LTLIBRARIES += libskualoader.la libskuapreload.la
libskualoader_la_LDFLAGS = $(AM_LDFLAGS) -Wl,-z,nodelete -Wl,-z,defs -Wl,-Bsymbolic
libskualoader_la_LIBADD = $(FMT_LIBS) -ldl
libskualoader_la_SOURCES = \
	src/loader/loader.cc src/loader/loader.h \
	src/loader/rebind.cc src/loader/rebind.h \
	src/base/result.cc src/base/ucx/instance.cc

# Preloaded into any program, so it needs the C library alone: a Python may bring a newer libstdc++.
libskuapreload_la_LDFLAGS = -Wl,--as-needed -Wl,-z,nodelete -Wl,-z,defs
libskuapreload_la_LIBADD = -ldl
libskuapreload_la_SOURCES = src/loader/preload.cc src/loader/preload.h

# What UCX finds as libuct_skuaNAME. The code of that plugin is installed as libskua_NAME.
PLUGIN_NAMES = $(patsubst libuct_skua%.la,%,$(filter libuct_skua%,$(plugin_LTLIBRARIES)))
INSTALLED_NAME = sed s/^libuct_skua/libskua_/
MODULE_FILES = $(PLUGIN_NAMES:%=modules/libuct_skua%.so.0)
MODULE_CPPFLAGS = -DSKUA_PLUGIN='"$*"'
EXTRA_DIST += src/loader/module.cc
modules/libuct_skua%.so.0: src/loader/module.cc libskuapreload.la
	@$(MKDIR_P) modules
	$(AM_V_GEN)$(CXXCOMPILE) $(MODULE_CPPFLAGS) -fPIC -c $< -o modules/$*.o
	@$(CXX) $(CXXFLAGS) $(LDFLAGS) -shared -Wl,--as-needed modules/$*.o .libs/libskuapreload.so -Wl,-rpath,'$$ORIGIN' $(LIBS) -o $@

# UCX looks for modules with the ending of its own libucs, and in a wheel that is .so.0.0.0 or .so.
link_module_names = for name in $(PLUGIN_NAMES:%=libuct_skua%.so); do \
	  for link in $$name $$name.0.0.0; do test -L '$(1)'/$$link || ln -s $$name.0 '$(1)'/$$link || exit; done; \
	done
