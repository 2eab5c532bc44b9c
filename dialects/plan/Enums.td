#ifndef SHIPLAP_PLAN_ENUMS
#define SHIPLAP_PLAN_ENUMS

include "mlir/IR/EnumAttr.td"

let cppNamespace = "::shiplap::plan" in {

def Plan_BufferKind : I32EnumAttr<"BufferKind", "who provides a buffer", [
    I32EnumAttrCase<"Input", 0, "input">,
    I32EnumAttrCase<"Output", 1, "output">,
    I32EnumAttrCase<"Temporary", 2, "temporary">]>;

def Plan_ArgumentKind : I32EnumAttr<"ArgumentKind", "what a kernel is passed", [
    I32EnumAttrCase<"Pointer", 0, "pointer">,
    I32EnumAttrCase<"Integer", 1, "integer">,
    I32EnumAttrCase<"Fault", 2, "fault">,
    I32EnumAttrCase<"Processors", 3, "processors">,
    I32EnumAttrCase<"TensorMap", 4, "tensor_map">]>;

def Plan_Epilogue : I32EnumAttr<"Epilogue", "more work for a matmul", [
    I32EnumAttrCase<"None", 0, "none">,
    I32EnumAttrCase<"Gelu", 1, "gelu">,
    I32EnumAttrCase<"GeluOnly", 2, "gelu_only">,
    I32EnumAttrCase<"LhsSums", 3, "lhs_sums">,
    I32EnumAttrCase<"RhsSums", 4, "rhs_sums">]>;

def Plan_Collective : I32EnumAttr<"Collective", "a kind of collective", [
    I32EnumAttrCase<"AllReduce", 0, "all_reduce">,
    I32EnumAttrCase<"AllGather", 1, "all_gather">,
    I32EnumAttrCase<"ReduceScatter", 2, "reduce_scatter">,
    I32EnumAttrCase<"AllToAll", 3, "all_to_all">,
    I32EnumAttrCase<"Broadcast", 4, "broadcast">,
    I32EnumAttrCase<"Send", 5, "send">,
    I32EnumAttrCase<"Recv", 6, "recv">]>;

}

#endif // SHIPLAP_PLAN_ENUMS
