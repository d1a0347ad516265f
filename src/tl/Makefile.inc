include src/tl/copy/Makefile.inc
include src/tl/rc/Makefile.inc

libskuacore_la_SOURCES += \
	src/tl/transfer/copier.cc src/tl/transfer/copier.h \
	src/tl/transfer/engine.cc src/tl/transfer/engine.h \
	src/tl/transfer/gatherer.cc src/tl/transfer/gatherer.h \
	src/tl/transfer/initiator.cc src/tl/transfer/initiator.h \
	src/tl/transfer/link.h \
	src/tl/transfer/message.cc src/tl/transfer/message.h \
	src/tl/transfer/pool.cc src/tl/transfer/pool.h \
	src/tl/transfer/pool_allocator.cc src/tl/transfer/pool_allocator.h \
	src/tl/transfer/target.cc src/tl/transfer/target.h \
	src/tl/transfer/workshop.cc src/tl/transfer/workshop.h \
	src/tl/wire/domain.cc src/tl/wire/domain.h \
	src/tl/wire/endpoint.cc src/tl/wire/endpoint.h \
	src/tl/wire/events.cc src/tl/wire/events.h \
	src/tl/wire/marker.cc src/tl/wire/marker.h src/tl/wire/role.cc src/tl/wire/role.h \
	src/tl/wire/interface.cc src/tl/wire/interface.h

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
	src/tl/shm/segment.cc src/tl/shm/segment.h \
	src/tl/shm/shared_memory.cc src/tl/shm/shared_memory.h \
	src/tl/shm/socket.cc src/tl/shm/socket.h
