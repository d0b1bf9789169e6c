/* cuBLAS, cuDNN and CUPTI, which accept every call and compute nothing.
 *   FAKE_CUDNN_ERROR  what cudnnCreate returns */
#include "stand_in.h"
#include <cudnn_graph.h>

enum { CUBLAS_VERSION = 120903, HEURISTIC_RESULT_BYTES = 96, CUPTI_VERSION = 28 };
typedef struct { void *stream; } Library;

int cublasCreate_v2(Library **library) { *library = new_handle(); return 0; }
int cublasSetStream_v2(Library *library, void *stream) { library->stream = stream; return 0; }
int cublasGetStream_v2(Library *library, void **stream) { *stream = library->stream; return 0; }
int cublasGetVersion_v2(Library *library, int *version) { *version = CUBLAS_VERSION; return 0; }
int cublasGetMathMode(Library *library, int *mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(Library *library, int *mode) { *mode = 0; return 0; }

int cublasGetProperty(libraryPropertyType which, int *value) {
    *value = (int[]){CUBLAS_VERSION / 10000, CUBLAS_VERSION / 100 % 100, CUBLAS_VERSION % 100}[which];
    return 0;
}

#define MATMUL(name) int name(Library *library) { LOG("%s", HOW(library->stream)); return 0; }
MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemm_v2)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }
int cublasLtCreate(void **out) { *out = new_handle(); return 0; }
int cublasLtMatmulDescCreate(void **out) { *out = new_handle(); return 0; }
int cublasLtMatrixLayoutCreate(void **out) { *out = new_handle(); return 0; }
int cublasLtMatmulPreferenceCreate(void **out) { *out = new_handle(); return 0; }

#define READS_ZERO(name) \
    int name(void *object, int attribute, void *out, size_t bytes) { memset(out, 0, bytes); return 0; }
READS_ZERO(cublasLtMatmulDescGetAttribute)
READS_ZERO(cublasLtMatmulAlgoCapGetAttribute)
READS_ZERO(cublasLtMatmulAlgoConfigGetAttribute)

int cublasLtMatmulAlgoGetHeuristic(void *library, void *matmul, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *library, void *matmul, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_bytes, void *stream) {
    LOG("%s", HOW(stream));
    return 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 12090; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "stand-in error"; }
void cudnnGetLastErrorString(char *text, size_t size) { *text = '\0'; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[which];
    return 0;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *library) {
    if (setting("FAKE_CUDNN_ERROR")) return setting("FAKE_CUDNN_ERROR");
    *library = new_handle();
    return 0;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t library, cudaStream_t stream) {
    ((Library *)library)->stream = stream;
    return 0;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t library, cudaStream_t *stream) {
    *stream = ((Library *)library)->stream;
    return 0;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
    *descriptor = new_handle();
    return 0;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t library, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t operands) {
    LOG("%s", HOW(((Library *)library)->stream));
    return 0;
}

/* Every graph has one engine, with no notes, no knobs and no workspace. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *found, void *out) {
    static const char json[] = "{}";
    int is_note = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE;
    int is_knob = name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (found) *found = type == CUDNN_TYPE_CHAR ? sizeof json : !(is_note || is_knob);
    if (!out) return 0;
    if (type == CUDNN_TYPE_CHAR) snprintf(out, wanted, "%s", json);
    if (type == CUDNN_TYPE_INT32) *(int32_t *)out = 0;
    if (type == CUDNN_TYPE_INT64)
        *(int64_t *)out = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    return 0;
}

int cuptiGetVersion(unsigned *version) { *version = CUPTI_VERSION; return 0; }
int cuptiGetResultString(int error, const char **text) { *text = "stand-in error"; return 0; }
int cuptiGetTimestamp(uint64_t *nanoseconds) { *nanoseconds = 1; return 0; }
