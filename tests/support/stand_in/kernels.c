/* Modules load, and kernels launch and compute nothing. A CUfunction is its own name. */
#include "stand_in.h"
#include <elf.h>

struct CUmod_st { const char *image; };

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = new_handle();
    (*module)->image = image;
    return 0;
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strdup(name);
    return 0;
}

static const Elf64_Shdr *sections_of(const char *image) {
    return (const Elf64_Shdr *)(image + ((const Elf64_Ehdr *)image)->e_shoff);
}

static const Elf64_Sym *find_symbol(const char *image, const char *name) {
    if (memcmp(image, ELFMAG, SELFMAG)) return NULL;
    const Elf64_Shdr *sections = sections_of(image);
    for (int s = 0; s < ((const Elf64_Ehdr *)image)->e_shnum; s++) {
        if (sections[s].sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *symbols = (const Elf64_Sym *)(image + sections[s].sh_offset);
        const char *names = image + sections[sections[s].sh_link].sh_offset;
        for (size_t i = 0; i < sections[s].sh_size / sizeof *symbols; i++)
            if (!strcmp(names + symbols[i].st_name, name)) return &symbols[i];
    }
    return NULL;
}

/* XLA keeps a program's constants in the symbols of its cubin. */
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
    const Elf64_Sym *symbol = find_symbol(module->image, name);
    if (!symbol) return CUDA_ERROR_NOT_FOUND;
    const Elf64_Shdr *section = &sections_of(module->image)[symbol->st_shndx];
    char *copy;
    CUresult error = reserve(&copy, symbol->st_size + 1, 0);
    if (error) return error;
    if (section->sh_type != SHT_NOBITS)
        memcpy(copy, module->image + section->sh_offset + symbol->st_value, symbol->st_size);
    if (address) *address = (CUdeviceptr)copy;
    if (bytes) *bytes = symbol->st_size;
    return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = 0;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
    return 0;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    *blocks = 2;
    return 0;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function,
                                                              int threads, size_t shared_bytes,
                                                              unsigned flags) {
    return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    LOG("%s %s", (char *)function, HOW(stream));
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    LOG("%s %s", (char *)function, HOW(config->hStream));
    return 0;
}

/* The kernels that are built into XLA. */
int cudaGetFuncBySymbol(const char **function, void *symbol) { *function = "built_in"; return 0; }
void **__cudaRegisterFatBinary(void *image) { return new_handle(); }
void __cudaRegisterFunction(void) {}
