libskuacore_la_SOURCES += src/md/gpu/runtime.h src/md/gpu/vendors.cc src/md/gpu/vendors.h
libskuacore_la_SOURCES += \
	src/md/gpu/allocation_ledger.cc src/md/gpu/allocation_ledger.h \
	src/md/gpu/copy_scheduler.cc src/md/gpu/copy_scheduler.h \
	src/md/gpu/gatherer.cc src/md/gpu/gatherer.h \
	src/md/gpu/queueing_delay.h \
	src/md/gpu/domain.cc src/md/gpu/domain.h \
	src/md/gpu/host_registration.cc src/md/gpu/host_registration.h \
	src/md/gpu/blocking_copier.cc src/md/gpu/blocking_copier.h \
	src/md/gpu/bounce_buffer.cc src/md/gpu/bounce_buffer.h \
	src/md/gpu/shared_pins.cc src/md/gpu/shared_pins.h \
	src/md/gpu/vendor_table.cc src/md/gpu/vendor_table.h \
	src/md/gpu/symbols.h

# Each vendor's Runtime, for its plugin and for programs that ask the drivers themselves.
VENDOR_LIBS =
if HAVE_CUDA
VENDOR_LIBS += libmdcuda.la
libmdcuda_la_CPPFLAGS = $(AM_CPPFLAGS) $(CUDA_CPPFLAGS)
libmdcuda_la_SOURCES = \
	src/md/cuda/contexts.cc src/md/cuda/contexts.h \
	src/md/cuda/driver.cc src/md/cuda/driver.h \
	src/md/cuda/free_hooks.cc src/md/cuda/free_hooks.h \
	src/md/cuda/idle_gate.cc src/md/cuda/idle_gate.h \
	src/md/cuda/kernel.cc src/md/cuda/kernel.h src/md/cuda/kernel_source.cc src/md/cuda/kernel_source.h \
	src/md/cuda/queue.h src/md/cuda/device_queue.cc src/md/cuda/engine_queue.cc src/md/cuda/staging_queue.cc \
	src/md/cuda/resources.cc src/md/cuda/resources.h \
	src/md/cuda/runtime.cc src/md/cuda/arrival_watch.h src/md/cuda/stall_watch.h \
	src/md/cuda/sharing.cc src/md/cuda/sharing.h \
	src/md/cuda/stream.cc src/md/cuda/stream.h \
	src/md/cuda/vendor.h
endif
if HAVE_ROCM
VENDOR_LIBS += libmdrocm.la
libmdrocm_la_CPPFLAGS = $(AM_CPPFLAGS) $(ROCM_CPPFLAGS)
libmdrocm_la_SOURCES = \
	src/md/rocm/agents.cc src/md/rocm/agents.h \
	src/md/rocm/allocation_ids.cc src/md/rocm/allocation_ids.h \
	src/md/rocm/chunks.cc src/md/rocm/chunks.h \
	src/md/rocm/driver.cc src/md/rocm/driver.h \
	src/md/rocm/queue.cc src/md/rocm/queue.h \
	src/md/rocm/runtime.cc src/md/rocm/vendor.h \
	src/md/rocm/sharing.cc src/md/rocm/sharing.h \
	src/md/rocm/watch.cc src/md/rocm/watch.h
endif
noinst_LTLIBRARIES += $(VENDOR_LIBS)

# The rules need no vendor header: a snapshot of any host can be judged with any build.
libskuacore_la_SOURCES += \
	src/md/cuda/route_rules.cc src/md/rocm/route_rules.cc \
	src/md/route/decision.cc src/md/route/decision.h \
	src/md/route/intra_node.cc src/md/route/intra_node.h \
	src/md/route/path.cc src/md/route/path.h \
	src/md/route/plan.cc src/md/route/plan.h \
	src/md/route/reason.h

libskuacore_la_SOURCES += \
	src/md/registry/allocation_leases.cc src/md/registry/allocation_leases.h \
	src/md/registry/binding.cc src/md/registry/binding.h \
	src/md/registry/chunk_runs.cc src/md/registry/chunk_runs.h \
	src/md/registry/directory.cc src/md/registry/directory.h \
	src/md/registry/exports.cc src/md/registry/exports.h \
	src/md/registry/imports.cc src/md/registry/imports.h \
	src/md/registry/lease.cc src/md/registry/lease.h \
	src/md/registry/idle_cache.cc src/md/registry/idle_cache.h \
	src/md/registry/nic.h \
	src/md/registry/range.h \
	src/md/registry/registry.cc src/md/registry/registry.h \
	src/md/registry/remote_key.cc src/md/registry/remote_key.h \
	src/md/registry/route_choice.cc src/md/registry/route_choice.h
