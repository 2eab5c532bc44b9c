#ifndef SHIPLAP_LAP_BASE
#define SHIPLAP_LAP_BASE

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/TensorEncoding.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Lap_Dialect : Dialect {
  let name = "lap";
  let cppNamespace = "::shiplap::lap";
  let summary = "Training steps on tensors: attention, matmul and collectives";
  let description = [{
    A program is one public `func.func` of one block, from tensors to tensors.
    Pointwise ops, gathers and reductions are `linalg.generic` with a body of
    `arith`, `math`, `linalg.index`, `lap.size` and `tensor.extract`; this
    dialect has the rest.

    Elements are `f32`, `f16`, `bf16`, `f64`, `i8` to `i64`, and `i1`, which is
    stored as one byte. A `tensor.extract` out of range and an integer division
    by zero are errors when the module runs, never stray accesses.

    These attributes describe the function. Any other `lap.*` attribute, or one
    in the wrong place, is an error.

    | Attribute | On | Meaning |
    |---|---|---|
    | `lap.symbols = array<i64: 8, 256>` | function | Declares `s0`, `s1`, ... with a typical value for each, which guides tuning alone |
    | `lap.requires = [#lap.requirement<...>]` | function | Conditions on the symbols' values |
    | `lap.target`, `lap.link`, `lap.machine`, `lap.messages` | function | As the attributes of those names below |
    | `lap.groups = [#lap.group<...>]` | function | Its groups of ranks |
    | `lap.bucket_cap = 1048576` | function | The most bytes in a bucket |
    | `lap.microbatches = 4`, `lap.pass = 0`, `lap.batch` | function, argument | As `-lap-split-batch` describes |
    | `lap.context = "group"`, `lap.balance = 0`, `lap.drawn`, `lap.term` | function, argument, result | As `-lap-split-sequence` describes |
    | `lap.tokens = #lap.tokens<...>` | attention | Its sequence is spread over a group |
    | `lap.memory_limit = 1073741824` | function | As `-lap-fit-memory` describes |
    | `lap.gathers = "alone"` | function | As `-lap-split-gathers` describes |
    | `lap.sharded = #lap.sharded<...>` | argument, result | Each rank keeps a share of it |
    | `lap.name = "x"` | argument, result | Its name in the module's signature. No two arguments share one |
    | `lap.strides = #lap.sizes<1, s0>` | argument, result | Its strides in elements; row-major if absent |
    | `lap.unsigned` | argument, result | Its `i8` elements are `uint8` to the caller |
    | `lap.donated` | argument | The caller does not read its memory again |
    | `lap.storage = array<i64: 0, 4096>` | result | It lies in the shared buffer of that number, at that offset in elements |
    | `lap.storage = array<i64: 0, 0>` | argument | It is that shared buffer, so results overwrite it in place. Every op still reads its old elements |
    | `lap.gradient = #lap.gradient<"fc.weight">` | result | It is that parameter's gradient, to be averaged over ranks |
    | `lap.cost = 0.25` | op | Its seconds, in place of the cost model's |
    | `lap.kernel = #lap.kernel<"mma.sync">` | op | The GPU kernel that is to compute it |
    | `lap.call = 3` | attention | The caller's callback of that number computes the same, so `#lap.kernel<"call">` may choose it |
    | `lap.find_masks = array<i64: 0>` | attention | Its score function may apply masks, and may add these captures as one. See `-lap-find-attention-masks` |

    Passes leave their results in `lap.skipped`, `lap.parameters`, `lap.piece`,
    `lap.stage`, `lap.modelled`, `lap.beside_collective`, `lap.buffers` and `lap.layouts`.
    Each pass's description explains its own.

    The tools upgrade older IR as they load it:

    | Format version | Has | Which becomes |
    |---|---|---|
    | 1 | `lap.link` and `lap.machine` as dictionaries | `#lap.link` and `#lap.machine` |
    | 1 | `lap.gradient = "name"` | `#lap.gradient<"name">` |
    | 1 and 2 | `lap.buckets`, with a list of buckets | `lap.messages` |
    | 1 and 2 | `lap.ready` | Nothing |
  }];
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Lap_Op<string mnemonic, list<Trait> traits = []>
    : Op<Lap_Dialect, mnemonic, traits>;

// Every rank must issue the same collectives in the same order. Writing this
// resource keeps any pass from dropping, merging or reordering them.
def Lap_Communicator : Resource<"::shiplap::lap::Communicator">;
defvar Lap_Communicates = MemoryEffects<[MemWrite<Lap_Communicator>]>;

def Lap_SizeAttr : AttrDef<Lap_Dialect, "Size"> {
  let mnemonic = "size";
  let summary = "A symbolic integer";
  let description = [{
    Integers and the symbols `s0`, `s1`, ..., combined with `+`, `-`, `*`,
    `floordiv(a, b)`, `mod(a, b)`, `min(a, b)` and `max(a, b)`. Symbols are
    never negative.
  }];
  let parameters = (ins "::shiplap::Size":$value);
  let hasCustomAssemblyFormat = 1;
}

def Lap_SizesAttr : AttrDef<Lap_Dialect, "Sizes",
    [DeclareAttrInterfaceMethods<VerifiableTensorEncoding>]> {
  let mnemonic = "sizes";
  let summary = "A list of symbolic integers";
  let description = [{
    As a tensor's encoding it gives the size of each `?`, so two tensors have
    the same shape exactly when their types say so:

    ```mlir
    tensor<?x?x384xf32, #lap.sizes<s0, s1 + 1>>
    ```
  }];
  let parameters = (ins "::shiplap::Sizes":$values);
  let hasCustomAssemblyFormat = 1;
}

def Lap_FutureType : TypeDef<Lap_Dialect, "Future"> {
  let mnemonic = "future";
  let summary = "The tensors that a collective in flight will give";
  let parameters = (ins OptionalArrayRefParameter<"::mlir::Type">:$types);
  let assemblyFormat = "(`<` $types^ `>`)?";
}

def Lap_Reduction : I32Enum<"Reduction", "how ranks' values combine", [
    I32EnumCase<"Sum", 0, "sum">, I32EnumCase<"Mean", 1, "mean">,
    I32EnumCase<"Min", 2, "min">, I32EnumCase<"Max", 3, "max">,
    I32EnumCase<"Product", 4, "product">]> {
  let cppNamespace = "::shiplap::lap";
}
def Lap_ReductionAttr : EnumAttr<Lap_Dialect, Lap_Reduction, "reduction">;

def Lap_ScanKind : I32Enum<"ScanKind", "how a scan combines elements", [
    I32EnumCase<"Sum", 0, "sum">, I32EnumCase<"Product", 1, "product">,
    I32EnumCase<"Min", 2, "min">, I32EnumCase<"Max", 3, "max">,
    I32EnumCase<"LogSumExp", 4, "logsumexp">]> {
  let cppNamespace = "::shiplap::lap";
}
def Lap_ScanKindAttr : EnumAttr<Lap_Dialect, Lap_ScanKind, "scan">;

def Lap_Tensor : Type<CPred<"::shiplap::lap::isSizedTensor($_self)">,
    "ranked tensor with a #lap.sizes entry for each '?'",
    "::mlir::RankedTensorType">;

#endif // SHIPLAP_LAP_BASE
