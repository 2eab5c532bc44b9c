include "dialects/lap/Base.td"
include "dialects/plan/Enums.td"
include "mlir/IR/SymbolInterfaces.td"

def Plan_Dialect : Dialect {
  let name = "plan";
  let cppNamespace = "::shiplap::plan";
  let summary = "Buffers, and the commands that the runtime executes on them";
  let description = [{
    A plan is one straight-line block. Its commands run in order on the caller's
    stream, except that a collective runs on the communication stream from its
    `plan.start` to its `plan.wait`. The dialect is the compiler's own: only
    `lap` IR and module files are stable.
  }];
  let dependentDialects = ["::shiplap::lap::LapDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def Plan_ArgumentAttr : AttrDef<Plan_Dialect, "Argument"> {
  let mnemonic = "argument";
  let summary = "One argument of a `plan.dispatch`";
  let description = [{
    A `pointer` and a `tensor_map` name one of the op's views, and an `integer`
    has a value. The fields mean what those of `Argument` in the module format
    do.
  }];
  let parameters = (ins EnumParameter<Plan_ArgumentKind>:$kind,
      OptionalParameter<"std::optional<unsigned>">:$view,
      OptionalParameter<"::shiplap::lap::SizeAttr">:$value,
      OptionalParameter<"::mlir::DenseI32ArrayAttr">:$box,
      DefaultValuedParameter<"unsigned", "0">:$swizzle_bytes);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Plan_BufferType : TypeDef<Plan_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "Memory for elements of one type";
  let parameters = (ins "::mlir::Type":$element);
  let assemblyFormat = "`<` $element `>`";
}

def Plan_ViewType : TypeDef<Plan_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "A strided tensor in a buffer";
}

def Plan_TokenType : TypeDef<Plan_Dialect, "Token"> {
  let mnemonic = "token";
  let summary = "A collective in flight";
}

class Plan_Op<string mnemonic, list<Trait> traits = []>
    : Op<Plan_Dialect, mnemonic,
         traits # [HasParent<"::mlir::func::FuncOp">]>;

def Plan_BufferOp : Plan_Op<"buffer"> {
  let summary = "Declares memory for a number of elements";
  let description = [{
    The caller provides inputs and outputs. A temporary lives from the first
    command that uses it to the last, and the runtime packs temporaries into one
    workspace for each shape. Only an input can be `donated`, or `written`,
    which lets commands write it and outputs lie in it.

    ```mlir
    %b = plan.buffer temporary <384 * s0> : <f32>
    ```
  }];
  let arguments = (ins Plan_BufferKind:$kind, Lap_SizeAttr:$count,
                       UnitAttr:$donated, UnitAttr:$written);
  let results = (outs Plan_BufferType:$buffer);
  let assemblyFormat = "$kind $count attr-dict `:` type($buffer)";
  let hasVerifier = 1;
}

def Plan_ViewOp : Plan_Op<"view", [Pure]> {
  let summary = "Names a strided tensor in a buffer";
  let description = [{
    It has a stride for each size, and lies inside the buffer.

    ```mlir
    %v = plan.view %b at <0> sizes <s0, 384> strides <384, 1> : <f32>
    ```
  }];
  let arguments = (ins Plan_BufferType:$buffer, Lap_SizeAttr:$offset,
                       Lap_SizesAttr:$sizes, Lap_SizesAttr:$strides);
  let results = (outs Plan_ViewType:$view);
  let assemblyFormat = [{
    $buffer `at` $offset `sizes` $sizes `strides` $strides attr-dict `:`
    type($buffer)
  }];
  let extraClassDeclaration = [{
    ::mlir::Type getElement() { return getBuffer().getType().getElement(); }
  }];
  let hasVerifier = 1;
}

class Plan_PortOp<string mnemonic> : Plan_Op<mnemonic> {
  let arguments = (ins StrAttr:$port, Plan_ViewType:$view,
                       UnitAttr:$is_unsigned);
  let assemblyFormat = "$port $view attr-dict";
  let hasVerifier = 1;
}

def Plan_InputOp : Plan_PortOp<"input"> {
  let summary = "Names the module's next input, a view of an input buffer";
}

def Plan_OutputOp : Plan_PortOp<"output"> {
  let summary = "Names the module's next output, a view of an output or a written input";
}

def Plan_RequireOp : Plan_Op<"require"> {
  let summary = "Refuses symbol values for which a size is negative";
  let arguments = (ins Lap_SizeAttr:$value, StrAttr:$message);
  let assemblyFormat = "$value $message attr-dict";
}

def Plan_LaunchOp : Plan_Op<"launch",
    [AttrSizedOperandSegments,
     DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs an op for which no kernel has been selected yet";
  let description = [{
    The kernel is a private function that holds one `lap` op. There is a view
    for each of its arguments and results.

    ```mlir
    plan.launch @layer_norm reads(%x, %w) writes(%y)
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, UnitAttr:$spare,
                       Variadic<Plan_ViewType>:$inputs,
                       Variadic<Plan_ViewType>:$outputs);
  let assemblyFormat =
      "$kernel `reads` `(` $inputs `)` `writes` `(` $outputs `)` attr-dict";
}

def Plan_DispatchOp : Plan_Op<"dispatch", [AttrSizedOperandSegments]> {
  let summary = "Runs one function of the module's code";
  let description = [{
    Scratch memory counts among the views that it writes. The attributes mean
    what the fields of `Launch` in the module format do, and `variant` is a few
    words for a report. So are `bytes`, `flops` and `seconds`: at the typical
    sizes, the memory that it touches, its arithmetic and its modelled time.
  }];
  let arguments = (ins StrAttr:$entry, Lap_SizesAttr:$grid,
                       Variadic<Plan_ViewType>:$inputs,
                       Variadic<Plan_ViewType>:$outputs,
                       TypedArrayAttrBase<Plan_ArgumentAttr, "arguments">:$arguments,
                       I32Attr:$threads, I32Attr:$local_bytes,
                       UnitAttr:$persistent, StrAttr:$variant,
                       DefaultValuedAttr<I64Attr, "0">:$bytes,
                       DefaultValuedAttr<I64Attr, "0">:$flops,
                       DefaultValuedAttr<F64Attr, "0">:$seconds,
                       UnitAttr:$spare);
  let assemblyFormat = [{
    $entry `grid` $grid `reads` `(` $inputs `)` `writes` `(` $outputs `)`
    attr-dict
  }];
  let hasVerifier = 1;
}

def Plan_ZeroOp : Plan_Op<"zero"> {
  let summary = "Clears a dense view";
  let arguments = (ins Plan_ViewType:$view);
  let assemblyFormat = "$view attr-dict";
}

def Plan_FaultedOp : Plan_Op<"faulted"> {
  let summary = "Writes the result of a `lap.faulted` to a view of one `i32`";
  let arguments = (ins Plan_ViewType:$view);
  let assemblyFormat = "$view attr-dict";
}

def Plan_BitcodeOp : Op<Plan_Dialect, "bitcode", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "The code of a kernel that is made from a C++ skeleton";
  let description = [{
    A loop kernel's code is a nested `builtin.module` instead.
  }];
  let arguments = (ins StrAttr:$kernel, AnyIntElementsAttr:$bytes);
  let assemblyFormat = "$kernel $bytes attr-dict";
}

def Plan_MatmulOp : Plan_Op<"matmul", [AttrSizedOperandSegments]> {
  let summary = "Calls the matmul library, on views of rank 2 or 3";
  let description = [{
    With `accumulate`, the product is added to what the output holds. That sum
    is divided by the `divisor`, if there is one.

    An `epilogue` asks the library to write `extra` too: the output's GELU in its
    tanh form, or the sums of an operand along the depth. With `gelu_only`,
    nothing else reads the output. The library may refuse, so `spare` launches
    follow, which compute the same and run only then.

    With `ends`, it is a `lap.grouped_matmul` on a CPU.
  }];
  let arguments = (ins Plan_ViewType:$lhs, Plan_ViewType:$rhs,
                       Optional<Plan_ViewType>:$bias,
                       Optional<Plan_ViewType>:$ends, Plan_ViewType:$output,
                       Optional<Plan_ViewType>:$extra,
                       UnitAttr:$allow_tf32, UnitAttr:$accumulate,
                       OptionalAttr<Lap_SizeAttr>:$divisor,
                       DefaultValuedAttr<Plan_Epilogue, "Epilogue::None">:$epilogue);
  let assemblyFormat = [{
    $lhs `,` $rhs (`bias` $bias^)? (`ends` $ends^)? `writes` $output
    (`and` $epilogue $extra^)? attr-dict
  }];
  let hasVerifier = 1;
}

def Plan_CallOp : Plan_Op<"call", [AttrSizedOperandSegments]> {
  let summary = "Calls back into the program that runs the module";
  let arguments = (ins I32Attr:$id, StrAttr:$callee,
                       Variadic<Plan_ViewType>:$inputs,
                       Variadic<Plan_ViewType>:$outputs);
  let assemblyFormat = [{
    $id $callee `reads` `(` $inputs `)` `writes` `(` $outputs `)` attr-dict
  }];
}

def Plan_StartOp : Plan_Op<"start", [AttrSizedOperandSegments]> {
  let summary = "Starts a collective on dense views";
  let description = [{
    The token has exactly one use. Until that wait, no command may write what
    the collective reads, or touch what it writes: `-plan-verify-hazards` checks
    that. The splits count elements, as do the `counts` of `lap.all_to_all_start`.

    ```mlir
    %t = plan.start all_reduce "bucket 0" reads %v writes %v on "data"
    plan.wait %t
    ```
  }];
  let arguments = (ins Plan_Collective:$kind, StrAttr:$label,
                       Optional<Plan_ViewType>:$counts,
                       Optional<Plan_ViewType>:$input,
                       Optional<Plan_ViewType>:$output, StrAttr:$group,
                       OptionalAttr<Lap_ReductionAttr>:$reduction,
                       OptionalAttr<I32Attr>:$peer,
                       OptionalAttr<Lap_SizesAttr>:$input_splits,
                       OptionalAttr<Lap_SizesAttr>:$output_splits,
                       OptionalAttr<StrArrayAttr>:$parameters);
  let results = (outs Plan_TokenType:$token);
  let assemblyFormat = [{
    $kind $label (`reads` $input^)? (`writes` $output^)? (`counts` $counts^)?
    `on` $group attr-dict
  }];
  let hasVerifier = 1;
}

def Plan_WaitOp : Plan_Op<"wait"> {
  let summary = "Orders later commands after a collective";
  let arguments = (ins Plan_TokenType:$token);
  let assemblyFormat = "$token attr-dict";
}
