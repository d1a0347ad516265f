# libFuzzer programs, under ASan and UBSan. `make fuzzers` builds test/fuzz/NAME.cc for each NAME, together
# with the product's sources in NAME_FUZZED. test/fuzz/NAME.dict, if there is one, gives it tokens.
FUZZERS = formats kernel_config
kernel_config_FUZZED = src/base/host/kernel_parsers.cc src/base/host/text.cc
formats_FUZZED = src/base/result.cc src/md/registry/remote_key.cc \
	src/base/host/gid.cc src/tl/rc/format.cc src/tl/shm/format.cc src/tl/transfer/message.cc

FUZZ_CXX = clang++
FUZZ_FLAGS = -std=c++20 -O0 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all

.PHONY: fuzzers
fuzzers: $(addprefix fuzz/,$(FUZZERS))

fuzz/objects/%.o: %.cc
	@$(MKDIR_P) $(@D)
	$(AM_V_CXX)$(FUZZ_CXX) $(FUZZ_FLAGS) -Wall -Wextra $(WERROR) -I. $(AM_CPPFLAGS) -MMD -MP -c $< -o $@

fuzz_objects = $(patsubst %.cc,fuzz/objects/%.o,test/fuzz/$(1).cc $($(1)_FUZZED))
$(foreach name,$(FUZZERS),$(eval fuzz/$(name): $(call fuzz_objects,$(name))))
$(eval -include $(foreach name,$(FUZZERS),$(patsubst %.o,%.d,$(call fuzz_objects,$(name)))))
$(addprefix fuzz/,$(FUZZERS)):
	$(AM_V_CXXLD)$(FUZZ_CXX) $(FUZZ_FLAGS) $^ $(UCX_LDFLAGS) -Wl,--as-needed -lucs $(FMT_LIBS) $(ZLIB_LIBS) -o $@
