# Builds csrc/ without Python, and runs the checker on it: make -j2 -C tests/c TARGET...
#
#   gcc, clang   on each instruction set that this CPU has
#   sanitize     the same under ASan and UBSan
#   neon         cross-compiled, under qemu, with and without sdot
#   avx512       through SIMDe, with and without VNNI, and with the twin of AMX
#   avx_vnni     AVX2, with its two VNNI instructions emulated
#   windows      only cross-compiles and links, with mingw
#   wine         and runs that
#   fuzz         libFuzzer, for FUZZ_SECONDS

ROOT := ../..
BUILD ?= $(ROOT)/build/c
CASES ?= 1000
FUZZ_SECONDS ?= 600

FLAGS := -std=c11 -ffp-contract=off -fno-math-errno -fno-trapping-math -I$(ROOT)/csrc -MMD \
         -DPS_CHECKED -Wall -Wextra -Wshadow -Werror
SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all

# MSVC's stdlib.h defines these macros, so one build does too.
gcc_CC := gcc -O3 '-Dmax(a,b)=no_max' '-Dmin(a,b)=no_min'
clang_CC := clang -O3
sanitize_CC := clang $(SANITIZE)
neon_CC := aarch64-linux-gnu-gcc -O3
windows_CC := x86_64-w64-mingw32-gcc -O2 -Wa,-muse-unaligned-vector-move
fuzz_CC := clang $(SANITIZE) -fsanitize=fuzzer

LIBRARY := $(filter-out csrc/python/%,$(patsubst $(ROOT)/%.c,%.o,$(wildcard $(ROOT)/csrc/*/*.c)))
CASE_FILES := $(addprefix tests/c/,api_case.o arrays.o attention_case.o cache_case.o sampling_case.o softmax_case.o)
CHECKED := gcc clang sanitize avx512 avx_vnni
WRAPPED := -Wl,--wrap=malloc,--wrap=pthread_create

.SUFFIXES:
.PHONY: $(CHECKED) neon windows wine fuzz

$(CHECKED): %: $(BUILD)/%/check
	$< $(CASES)

neon: $(BUILD)/neon/check
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 $< $(CASES)
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72 $< $(CASES)

windows: $(addprefix $(BUILD)/windows/,$(LIBRARY) $(CASE_FILES) tests/c/check.o)
	@$(windows_CC) $^ -Wl,--wrap=malloc -o $(BUILD)/windows/check.exe

wine: windows
	WINEDEBUG=-all WINEPREFIX=$(abspath $(BUILD))/wine wine $(BUILD)/windows/check.exe $(CASES)

fuzz: $(addprefix $(BUILD)/fuzz/,$(LIBRARY) $(CASE_FILES) tests/c/fuzz.o)
	$(fuzz_CC) $^ -lm -o $(BUILD)/fuzz/fuzz
	mkdir -p $(BUILD)/fuzz/corpus
	cd $(BUILD)/fuzz && ./fuzz corpus -max_len=400 -len_control=0 -timeout=30 -max_total_time=$(FUZZ_SECONDS)

define VARIANT
$(BUILD)/$1/%.o: $(ROOT)/%.c
	@mkdir -p $$(@D)
	@$($1_CC) $(FLAGS) -c $$< -o $$@

$(BUILD)/$1/check: $(addprefix $(BUILD)/$1/,$(LIBRARY) $(CASE_FILES) tests/c/check.o)
	@$($1_CC) $$^ $(WRAPPED) -lm -pthread -o $$@
endef

$(foreach name,gcc clang sanitize neon windows fuzz,$(eval $(call VARIANT,$(name))))

# The emulated builds take all but some kernels from the gcc one.
from_gcc_without = $(addprefix $(BUILD)/gcc/,$(filter-out $1,$(LIBRARY)) $(CASE_FILES) tests/c/check.o)

$(BUILD)/avx512/check: $(call from_gcc_without,csrc/isa/%) \
                       $(addprefix $(BUILD)/avx512/,PS_FLOAT.o PS_DOUBLE.o PS_BYTE_DOT.o PS_AMX.o)
$(BUILD)/avx_vnni/check: $(call from_gcc_without,%/avx2_vnni.o %/features.o) \
                         $(BUILD)/gcc/tests/c/avx_vnni_emulated.o
$(BUILD)/avx512/check $(BUILD)/avx_vnni/check:
	@mkdir -p $(@D)
	@gcc $^ $(WRAPPED) -lm -pthread -o $@

$(BUILD)/avx512/%.o: avx512_emulated.c
	@mkdir -p $(@D)
	@gcc -O2 -Wno-psabi $(FLAGS) -D$* -c $< -o $@

-include $(wildcard $(BUILD)/*/*.d $(BUILD)/*/*/*/*.d)
