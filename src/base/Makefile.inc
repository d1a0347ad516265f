libskuacore_la_SOURCES += \
	src/base/background.cc src/base/background.h \
	src/base/bytes.h \
	src/base/counters.cc src/base/counters.h \
	src/base/file_descriptor.h \
	src/base/fork.cc src/base/fork.h \
	src/base/library.cc src/base/library.h \
	src/base/log.cc src/base/log.h \
	src/base/private_descriptor.cc src/base/private_descriptor.h \
	src/base/queue.h \
	src/base/random.cc src/base/random.h \
	src/base/result.cc src/base/result.h \
	src/base/route.h \
	src/base/setting_table.cc src/base/setting_table.h \
	src/base/settings.cc src/base/settings.h \
	src/base/shared_memory.cc src/base/shared_memory.h \
	src/base/ucx/abi.h \
	src/base/ucx/async_handler.cc src/base/ucx/async_handler.h \
	src/base/ucx/boundary.cc src/base/ucx/boundary.h \
	src/base/ucx/deferred_calls.cc src/base/ucx/deferred_calls.h \
	src/base/ucx/unmap_events.cc src/base/ucx/unmap_events.h \
	src/base/ucx/worker_lock.cc src/base/ucx/worker_lock.h \
	src/base/ucx/domain.cc src/base/ucx/domain.h \
	src/base/ucx/endpoint_operations.h \
	src/base/ucx/flush_caller.cc src/base/ucx/flush_caller.h \
	src/base/ucx/instance.cc src/base/ucx/instance.h \
	src/base/ucx/interface.cc src/base/ucx/interface.h \
	src/base/ucx/memory_events.cc src/base/ucx/memory_events.h \
	src/base/ucx/older.cc src/base/ucx/older.h \
	src/base/ucx/plugin.cc src/base/ucx/plugin.h \
	src/base/ucx/version.cc src/base/ucx/version.h \
	src/base/verbs/address.cc src/base/verbs/address.h
