libskuacore_la_SOURCES += \
	src/tl/copy/census_transport.cc src/tl/copy/census_transport.h \
	src/tl/copy/cost_asker.cc src/tl/copy/cost_asker.h \
	src/tl/copy/endpoint.h src/tl/copy/domain.h \
	src/tl/copy/interface.cc src/tl/copy/interface.h \
	src/tl/copy/peer_census.cc src/tl/copy/peer_census.h \
	src/tl/copy/plugin.cc src/tl/copy/plugin.h \
	src/tl/copy/stock_peer_watch.cc src/tl/copy/stock_peer_watch.h

if HAVE_CUDA
plugin_LTLIBRARIES += libuct_skuacuda.la
libuct_skuacuda_la_SOURCES = src/tl/copy/cuda_plugin.cc
libuct_skuacuda_la_LDFLAGS = $(PLUGIN_LINK_FLAGS)
libuct_skuacuda_la_LIBADD = libmdcuda.la $(CORE_LIBS) -ldl
endif

if HAVE_ROCM
plugin_LTLIBRARIES += libuct_skuarocm.la
libuct_skuarocm_la_SOURCES = src/tl/copy/rocm_plugin.cc
libuct_skuarocm_la_LDFLAGS = $(PLUGIN_LINK_FLAGS)
libuct_skuarocm_la_LIBADD = libmdrocm.la $(CORE_LIBS) -ldl
endif
