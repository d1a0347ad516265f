# The GNUmakefile of a build that test/variant makes. Most of the compiler's time goes into the same
# templates again and again, so each library or program becomes one translation unit.
.DEFAULT_GOAL := all
override CPPFLAGS := -include $(shared)/common.h
borrowed := $(file <borrowed)

# $(call own_sources,TARGET) are those whose objects the main build has not lent.
is_borrowed = $(filter $(basename $(2)).% $(dir $(2))$(1)-$(notdir $(basename $(2))).%,$(borrowed))
own_sources = $(strip $(foreach source,$(filter %.cc,$($(1)_SOURCES)),\
	$(if $(call is_borrowed,$(1),$(source)),,$(source))))

# The simulated drivers have flags of their own for each object.
targets := $(filter-out stage_sim_%,$(shell sed -n 's/^am_\(.*\)_OBJECTS =.*/\1/p' Makefile))
$(foreach target,$(targets),$(eval override $(target)_OBJECTS = \
	$$(filter $$(borrowed),$$(am_$(target)_OBJECTS)) $$(if $$(call own_sources,$(target)),together/$(target).lo)))

include Makefile

# Some of these are preloaded into programs that have no sanitizer.
stage/sim/%: private LIBS =

.SECONDEXPANSION:
together/%.lo: $$(call own_sources,$$*) config.h
	@$(MKDIR_P) $(@D)
	$(AM_V_CXX)$(srcdir)/test/compile-together together/$* $(addprefix $(srcdir)/,$(call own_sources,$*)) -- \
	  $(CXX) $(DEFS) $(DEFAULT_INCLUDES) $(or $($*_CPPFLAGS),$(AM_CPPFLAGS)) $(CPPFLAGS) $(AM_CXXFLAGS) $(CXXFLAGS)

-include $(wildcard together/*.d)
