if HAVE_VERBS
plugin_LTLIBRARIES += libuct_skuarc.la
libuct_skuarc_la_LDFLAGS = $(PLUGIN_LINK_FLAGS)
libuct_skuarc_la_LIBADD = $(CORE_LIBS) $(VERBS_LIBS)
libuct_skuarc_la_SOURCES = \
	src/tl/rc/async_handler.cc src/tl/rc/async_handler.h \
	src/tl/rc/connection.cc src/tl/rc/connection.h \
	src/tl/rc/datagrams.cc src/tl/rc/datagrams.h \
	src/tl/rc/device.cc src/tl/rc/device.h \
	src/tl/rc/endpoint.cc src/tl/rc/endpoint.h \
	src/tl/rc/format.cc src/tl/rc/format.h \
	src/tl/rc/interface.cc src/tl/rc/interface.h \
	src/tl/rc/ip_routes.cc src/tl/rc/ip_routes.h \
	src/tl/rc/plugin.cc \
	src/tl/rc/port.cc src/tl/rc/port.h \
	src/tl/rc/progress.cc \
	src/tl/rc/queues.cc src/tl/rc/queues.h \
	src/tl/rc/settings.cc src/tl/rc/settings.h \
	src/tl/rc/switchboard.cc src/tl/rc/switchboard.h \
	src/tl/rc/verbs.cc src/tl/rc/verbs.h
endif
