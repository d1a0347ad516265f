include src/tl/copy/Makefile.inc
include src/tl/rc/Makefile.inc

libskuacore_la_SOURCES += \
	src/tl/stage/copier.cc src/tl/stage/copier.h \
	src/tl/stage/engine.cc src/tl/stage/engine.h \
	src/tl/stage/gatherer.cc src/tl/stage/gatherer.h \
	src/tl/stage/initiator.cc src/tl/stage/initiator.h \
	src/tl/stage/link.h \
	src/tl/stage/message.cc src/tl/stage/message.h \
	src/tl/stage/pool.cc src/tl/stage/pool.h \
	src/tl/stage/pool_allocator.cc src/tl/stage/pool_allocator.h \
	src/tl/stage/target.cc src/tl/stage/target.h \
	src/tl/stage/workshop.cc src/tl/stage/workshop.h \
	src/tl/wire/domain.cc src/tl/wire/domain.h \
	src/tl/wire/endpoint.cc src/tl/wire/endpoint.h \
	src/tl/wire/events.cc src/tl/wire/events.h \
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
	src/tl/shm/plugin.cc \
	src/tl/shm/ring.h \
	src/tl/shm/segment.cc src/tl/shm/segment.h \
	src/tl/shm/shared_memory.cc src/tl/shm/shared_memory.h \
	src/tl/shm/socket.cc src/tl/shm/socket.h
