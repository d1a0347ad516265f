include src/tl/copy/Makefile.inc
include src/tl/rc/Makefile.inc

libskuacore_la_SOURCES += \
	src/tl/transfer/atomic.cc src/tl/transfer/atomic.h \
	src/tl/transfer/choose_path.cc src/tl/transfer/choose_path.h \
	src/tl/transfer/engine.cc src/tl/transfer/engine.h \
	src/tl/transfer/fragment.cc src/tl/transfer/fragment.h \
	src/tl/transfer/host_pool.cc src/tl/transfer/host_pool.h \
	src/tl/transfer/initiator.cc src/tl/transfer/initiator.h \
	src/tl/transfer/message.cc src/tl/transfer/message.h \
	src/tl/transfer/peer_mapper.cc src/tl/transfer/peer_mapper.h \
	src/tl/transfer/pool_allocator.cc src/tl/transfer/pool_allocator.h \
	src/tl/transfer/pool_budget.cc src/tl/transfer/pool_budget.h \
	src/tl/transfer/relay_pool.cc src/tl/transfer/relay_pool.h \
	src/tl/transfer/resources.cc src/tl/transfer/resources.h \
	src/tl/transfer/responder.cc src/tl/transfer/responder.h \
	src/tl/transfer/path_chooser.cc src/tl/transfer/path_chooser.h \
	src/tl/transfer/staging_timer.cc src/tl/transfer/staging_timer.h \
	src/tl/transfer/load_meter.h \
	src/tl/transfer/link.h \
	src/tl/wire/worker.cc src/tl/wire/worker.h \
	src/tl/wire/domain.cc src/tl/wire/domain.h \
	src/tl/wire/endpoint.cc src/tl/wire/endpoint.h \
	src/tl/wire/events.cc src/tl/wire/events.h \
	src/tl/wire/marker.cc src/tl/wire/marker.h src/tl/wire/role.cc src/tl/wire/role.h \
	src/tl/wire/ucp_settings.h \
	src/tl/wire/flush.cc src/tl/wire/interface.cc src/tl/wire/interface.h

plugin_LTLIBRARIES += libuct_skuashm.la
libuct_skuashm_la_LDFLAGS = $(PLUGIN_LINK_FLAGS)
libuct_skuashm_la_LIBADD = $(CORE_LIBS)
libuct_skuashm_la_SOURCES = \
	src/tl/shm/connection.cc src/tl/shm/connection.h \
	src/tl/shm/costs.cc src/tl/shm/costs.h \
	src/tl/shm/endpoint.cc src/tl/shm/endpoint.h \
	src/tl/shm/format.cc src/tl/shm/format.h \
	src/tl/shm/interface.cc src/tl/shm/interface.h \
	src/tl/shm/listener.cc src/tl/shm/listener.h \
	src/tl/shm/plugin.cc \
	src/tl/shm/ring.h \
	src/tl/shm/doorbell.h \
	src/tl/shm/socket.cc src/tl/shm/socket.h
