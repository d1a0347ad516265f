if HAVE_VERBS
plugin_LTLIBRARIES += libuct_skuarc.la
libuct_skuarc_la_LDFLAGS = $(PLUGIN_LINK_FLAGS)
libuct_skuarc_la_LIBADD = $(CORE_LIBS) $(VERBS_LIBS)
libuct_skuarc_la_SOURCES = \
	src/base/verbs/data_direct.cc src/base/verbs/data_direct.h \
	src/base/verbs/device.cc src/base/verbs/device.h \
	src/base/verbs/handles.cc src/base/verbs/handles.h \
	src/base/verbs/loopback.cc src/base/verbs/loopback.h \
	src/base/verbs/options.cc src/base/verbs/options.h \
	src/base/verbs/port.cc src/base/verbs/port.h \
	src/base/verbs/queue_pair.cc src/base/verbs/queue_pair.h \
	src/tl/rc/buffers.cc src/tl/rc/buffers.h \
	src/tl/rc/channel.cc src/tl/rc/channel.h \
	src/tl/rc/chunk_keys.cc src/tl/rc/chunk_keys.h \
	src/tl/rc/connection.cc src/tl/rc/connection.h \
	src/tl/rc/connection_events.cc src/tl/rc/connection_events.h \
	src/tl/rc/connection_manager.cc src/tl/rc/connection_manager.h \
	src/tl/rc/datagrams.cc src/tl/rc/datagrams.h \
	src/tl/rc/device.cc src/tl/rc/device.h \
	src/tl/rc/endpoint.cc src/tl/rc/endpoint.h \
	src/tl/rc/format.cc src/tl/rc/format.h \
	src/tl/rc/handshake.cc \
	src/tl/rc/interface.cc src/tl/rc/interface.h \
	src/tl/rc/ip_routes.cc src/tl/rc/ip_routes.h \
	src/tl/rc/memory.cc src/tl/rc/memory.h \
	src/tl/rc/operation.cc src/tl/rc/operation.h \
	src/tl/rc/path_search.cc \
	src/tl/rc/plugin.cc \
	src/tl/rc/progress.cc \
	src/tl/rc/queue_pair.cc src/tl/rc/queue_pair.h \
	src/tl/rc/queues.cc src/tl/rc/queues.h \
	src/tl/rc/rail.cc src/tl/rc/rail.h \
	src/tl/rc/recovery.cc \
	src/tl/rc/resolver.cc src/tl/rc/resolver.h \
	src/tl/rc/send_queue.cc
endif
