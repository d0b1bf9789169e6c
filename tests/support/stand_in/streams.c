/* A stream runs everything at once, and a graph only counts its nodes. */
#include "stand_in.h"

struct CUgraph_st { size_t nodes; };
struct CUstream_st { CUgraph capture; };

static CUgraph capture_of(CUstream stream) {
    int built_in = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
    return built_in ? NULL : stream->capture;
}

int captured(void *stream) {
    CUgraph graph = capture_of(stream);
    if (graph) graph->nodes++;
    return graph != NULL;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { *stream = new_handle(); return 0; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return cuCtxGetCurrent(context); }
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    static char any;
    *event = (CUevent)&any;
    return 0;
}
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { *ms = 0.01; return 0; }
CUresult cuEventElapsedTime_v2(float *ms, CUevent start, CUevent end) { *ms = 0.01; return 0; }

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    if (!captured(stream)) function(data);
    return 0;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback call, void *data, unsigned flags) {
    call(stream, CUDA_SUCCESS, data);
    return 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    stream->capture = new_handle();
    return 0;
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *after,
                                     const CUgraphEdgeData *edges, size_t count,
                                     CUstreamCaptureMode mode) {
    stream->capture = graph;
    return 0;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    *graph = stream->capture;
    stream->capture = NULL;
    return 0;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = capture_of(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return 0;
}
int cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamIsCapturing(stream, status);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) { *graph = new_handle(); return 0; }

static CUresult add(CUgraphNode *node, CUgraph graph) {
    *node = new_handle();
    graph->nodes++;
    return 0;
}

#define PLACE CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count
CUresult cuGraphAddEmptyNode(PLACE) { return add(node, graph); }
CUresult cuGraphAddChildGraphNode(PLACE, CUgraph child) { return add(node, graph); }
CUresult cuGraphAddKernelNode(PLACE, const CUDA_KERNEL_NODE_PARAMS *p) { return add(node, graph); }
CUresult cuGraphAddMemcpyNode(PLACE, const CUDA_MEMCPY3D *p, CUcontext c) { return add(node, graph); }
CUresult cuGraphAddMemsetNode(PLACE, const CUDA_MEMSET_NODE_PARAMS *p, CUcontext c) {
    return add(node, graph);
}

/* The driver makes the graphs of a condition's branches. */
CUresult cuGraphAddNode(PLACE, CUgraphNodeParams *parameters) {
    if (parameters->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
        CUDA_CONDITIONAL_NODE_PARAMS *condition = &parameters->conditional;
        condition->phGraph_out = calloc(condition->size, sizeof(CUgraph));
        for (unsigned i = 0; i < condition->size; i++) condition->phGraph_out[i] = new_handle();
    }
    return add(node, graph);
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *p) {
    return cuGraphAddNode(node, graph, after, count, p);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = new_handle();
    *count = graph->nodes;
    return 0;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    if (nodes && *count) *nodes = new_handle();
    *count = graph->nodes > 0;
    return 0;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = (CUgraphExec)graph;
    return 0;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    LOG("%zu", ((CUgraph)executable)->nodes);
    return 0;
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute which, void *bytes) {
    *(uint64_t *)bytes = 0;
    return 0;
}
