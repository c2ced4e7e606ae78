/-
One Lean worker: a JSON request a line in, a JSON reply a line out. checker.py runs two, in separate sandboxes.

* The elaborator (`elaborate`) reads the model's text, and so may run its code. Nothing it says is believed.
  It hands over the proof term as plain data.
* The judge (`state`, `judge`) reads only the task's own text and that data. It asks the kernel whether the
  term proves the task's statement, and which axioms it rests on.

Environments are values, so nothing that one request declares is there for the next.
-/
import Lean
open Lean Elab

/-! ## Terms as data: a table of nodes, each of which refers only to earlier ones -/

def nameToJson (name : Name) : Json :=
  .arr <| name.components.toArray.map fun | .num _ n => toJson n | .str _ s => .str s | _ => .null

def nameOfJson (json : Json) : Except String Name := do
  (← json.getArr?).foldlM (init := .anonymous) fun
    | name, .str s => pure (.str name s)
    | name, n => .num name <$> n.getNat?

def levelToJson : Level → Json
  | .zero => .arr #["0"]
  | .succ a => .arr #["+", levelToJson a]
  | .max a b => .arr #["max", levelToJson a, levelToJson b]
  | .imax a b => .arr #["imax", levelToJson a, levelToJson b]
  | .param name => .arr #["param", nameToJson name]
  | .mvar _ => .null

partial def levelOfJson (json : Json) : Except String Level := do
  match ← json.getArr? with
  | #[.str "0"] => pure .zero
  | #[.str "+", a] => .succ <$> levelOfJson a
  | #[.str "max", a, b] => .max <$> levelOfJson a <*> levelOfJson b
  | #[.str "imax", a, b] => .imax <$> levelOfJson a <*> levelOfJson b
  | #[.str "param", name] => .param <$> nameOfJson name
  | _ => throw "a malformed universe level"

structure Export where
  nodes : Array Json := #[]
  index : ExprStructMap Json := {}
  declarations : Array Json := #[]
  visited : NameSet := {}

abbrev ExportM := StateRefT Export IO

/-- Binder names and metadata mean nothing to the kernel, and are left out. -/
partial def exportExpr (e : Expr) : ExportM Json := do
  if let .mdata _ inner := e then return ← exportExpr inner
  if let some known := (← get).index[ExprStructEq.mk e]? then return known
  let node : Array Json ← match e with
    | .app f a => pure #[← exportExpr f, ← exportExpr a]
    | .bvar i => pure #["var", toJson i]
    | .sort u => pure #["sort", levelToJson u]
    | .const name us => pure #["const", nameToJson name, .arr (us.toArray.map levelToJson)]
    | .lam _ t b _ => pure #["fun", ← exportExpr t, ← exportExpr b]
    | .forallE _ t b _ => pure #["forall", ← exportExpr t, ← exportExpr b]
    | .letE _ t v b _ => pure #["let", ← exportExpr t, ← exportExpr v, ← exportExpr b]
    | .lit (.natVal n) => pure #["nat", toString n]
    | .lit (.strVal s) => pure #["str", s]
    | .proj name i s => pure #["proj", nameToJson name, toJson i, ← exportExpr s]
    | _ => throw (.userError "the proof term is not closed")
  modifyGet fun s =>
    let position := toJson s.nodes.size
    (position, { s with nodes := s.nodes.push (.arr node), index := s.index.insert e position })

def nodeAt (table : Array Expr) (position : Json) : Except String Expr := do
  let some e := table[← position.getNat?]? | throw "a reference to a missing node"
  pure e

def exprOfJson (table : Array Expr) (json : Json) : Except String Expr := do
  let node := nodeAt table
  match ← json.getArr? with
  | #[f@(.num _), a] => .app <$> node f <*> node a
  | #[.str "var", i] => .bvar <$> i.getNat?
  | #[.str "sort", u] => .sort <$> levelOfJson u
  | #[.str "const", name, .arr us] => .const <$> nameOfJson name <*> us.toList.mapM levelOfJson
  | #[.str "fun", t, b] => return .lam `x (← node t) (← node b) .default
  | #[.str "forall", t, b] => return .forallE `x (← node t) (← node b) .default
  | #[.str "let", t, v, b] => return .letE `x (← node t) (← node v) (← node b) false
  | #[.str "nat", .str digits] => if let some n := digits.toNat? then pure (mkRawNatLit n) else throw "a bad number"
  | #[.str "str", .str s] => pure (mkStrLit s)
  | #[.str "proj", name, i, s] => .proj <$> nameOfJson name <*> i.getNat? <*> node s
  | _ => throw "a malformed node"

/-- Exports what `e` uses beyond `base`, each declaration after those that it needs. -/
partial def exportUses (base env : Kernel.Environment) (e : Expr) : ExportM Unit :=
  e.getUsedConstants.forM visit
where
  find (name : Name) : ExportM ConstantInfo := do
    let some info := env.find? name | throw (.userError s!"unknown constant {name}")
    pure info
  typed (info : ConstantInfo) : ExportM (Array Json) := do
    exportUses base env info.type
    pure #[nameToJson info.name, ← exportExpr info.type]
  emit (kind : String) (info : ConstantInfo) (rest : Array Json) : ExportM Unit := do
    let levels := Json.arr (info.levelParams.toArray.map nameToJson)
    let declaration := Json.arr (#[.str kind, nameToJson info.name, levels] ++ rest)
    modify fun s => { s with declarations := s.declarations.push declaration }
  valued (kind : String) (info : ConstantInfo) (value : Expr) : ExportM Unit := do
    exportUses base env info.type
    exportUses base env value
    emit kind info #[← exportExpr info.type, ← exportExpr value]
  visit (name : Name) : ExportM Unit := do
    if (base.find? name).isSome || (← get).visited.contains name then return
    modify fun s => { s with visited := s.visited.insert name }
    let info ← find name
    match info with
    | .thmInfo v => valued "theorem" info v.value
    | .defnInfo v => valued "def" info v.value
    | .opaqueInfo v => valued "opaque" info v.value
    | .ctorInfo v => visit v.induct
    | .recInfo v => v.all.forM visit
    | .inductInfo v =>
      modify fun s => { s with visited := v.all.foldl (·.insert ·) s.visited }
      let types ← v.all.toArray.mapM fun member => do
        let .inductInfo type ← find member | throw (.userError s!"{member} is not a type")
        let constructors ← type.ctors.toArray.mapM fun name => do Json.arr <$> typed (← find name)
        pure (Json.arr ((← typed (.inductInfo type)).push (.arr constructors)))
      emit "inductive" info #[toJson v.numParams, .arr types]
    | _ => emit "axiom" info #[]

def typeOfJson (table : Array Expr) (json : Json) : Except String InductiveType := do
  let .arr #[name, type, .arr constructors] := json | throw "a malformed type"
  let ctors ← constructors.toList.mapM fun
    | .arr #[name, type] => return ({ name := ← nameOfJson name, type := ← nodeAt table type } : Constructor)
    | _ => throw "a malformed constructor"
  return { name := ← nameOfJson name, type := ← nodeAt table type, ctors }

/-- Only safe declarations can be written, and no axiom. -/
def declarationOfJson (env : Kernel.Environment) (table : Array Expr) (json : Json) :
    Except String (Name × Declaration) := do
  let .str kind :: name :: .arr levels :: rest := (← json.getArr?).toList | throw "a malformed declaration"
  let name ← nameOfJson name
  let levelParams ← levels.toList.mapM nameOfJson
  let [a, b] := rest | throw s!"it depends on the axiom {name}"
  if kind == "inductive" then
    return (name, .inductDecl levelParams (← a.getNat?) (← (← b.getArr?).toList.mapM (typeOfJson table)) false)
  let type ← nodeAt table a
  let value ← nodeAt table b
  match kind with
  | "theorem" => return (name, .thmDecl { name, levelParams, type, value })
  | "opaque" => return (name, .opaqueDecl { name, levelParams, type, value, isUnsafe := false })
  | _ =>
    let hints := .regular (getMaxHeight (.ofKernelEnv env) value + 1)
    return (name, .defnDecl { name, levelParams, type, value, hints, safety := .safe })

/-! ## Elaboration -/

structure Failure where
  message : String
  /-- Whether the text was Lean at all. -/
  parsed : Bool := true

def firstError (log : MessageLog) : IO (Option String) :=
  (log.toList.find? (·.severity matches .error)).mapM (·.data.toString)

/-- A theorem's proof becomes `sorry`, unless it is one name: `rfl` also makes the theorem a definitional one. -/
def withoutProof (command : Syntax) : Command.CommandElabM Syntax := do
  let declaration := command[1]
  let isTheorem := declaration.isOfKind ``Parser.Command.theorem || declaration[0].getAtomVal == "lemma"
  if !isTheorem || declaration[3][1].isIdent then return command
  return command.setArg 1 (declaration.setArg 3 (← `(Parser.Command.declValSimple| := sorry)))

/-- Runs the commands of `text`, up to the first error. -/
def runCommands (start : Command.State) (text : String) (skipProofs := false) : IO (Except Failure Command.State) := do
  let inputCtx := Parser.mkInputContext text "response"
  let mut state : Frontend.State := { commandState := { start with messages := {} }, parserState := {}, cmdPos := 0 }
  repeat
    let scope := state.commandState.scopes.head!
    let context := { scope with env := state.commandState.env, options := scope.opts }
    let (command, parserState, log) := Parser.parseCommand inputCtx context state.parserState {}
    if let some message ← firstError log then return .error { message, parsed := false }
    if command.isOfKind ``Parser.Command.eoi then break
    if Parser.isTerminalCommand command then return .error { message := "#exit and import are not allowed here" }
    let elaborated := Frontend.runCommandElabM do  -- not top level: no linters
      Command.elabCommand (← if skipProofs then withoutProof command else pure command)
    state := (← elaborated.run { inputCtx } |>.run { state with parserState }).2
    if let some message ← firstError state.commandState.messages then return .error { message }
  return .ok state.commandState

def orThrow (result : Except Failure α) : IO α :=
  IO.ofExcept (result.mapError (·.message))

def field (request : Json) (name : String) : IO String :=
  IO.ofExcept (request.getObjValAs? String name)

def findTheorem (before after : Command.State) (name : String) : IO TheoremVal := do
  let env := after.env.toKernelEnv
  let declared := env.constants.foldStage2 (fun (names : Array Name) found _ => names.push found) #[]
  -- A response may put it in a namespace, or make it private.
  let name := name.toName
  let full := if name.getRoot == `_root_ then name.replacePrefix `_root_ .anonymous else before.scopes.head!.currNamespace ++ name
  let candidates := #[full, mkPrivateName before.env full] ++ declared.filter name.isSuffixOf
  let some (.thmInfo found) := (candidates.find? fun c => (env.find? c).isSome && !before.env.contains c).bind env.find?
    | throw (.userError s!"there is no theorem {name}")
  pure found

/-- The sources are readings of one response. The first that compiles is exported. -/
def elaborate (header : Command.State) (request : Json) : IO Json := do
  let mut failures : Array Failure := #[]
  for source in ← IO.ofExcept (request.getObjValAs? (Array String) "sources") do
    match ← runCommands header source with
    | .error failure => failures := failures.push failure
    | .ok state =>
      let value := (← findTheorem header state (← field request "name")).value
      let (root, data) ← (exportUses header.env.toKernelEnv state.env.toKernelEnv value *> exportExpr value).run {}
      let proof := Json.mkObj [("nodes", .arr data.nodes), ("declarations", .arr data.declarations), ("root", root)]
      return Json.mkObj [("proof", proof)]
  let failure := (failures.find? Failure.parsed).getD (failures.getD 0 { message := "there is no proof" })
  throw (.userError failure.message)

/-! ## Judgement -/

/-- The task's statement, proved by `sorry`. A term that cites it therefore depends on `sorryAx`. -/
structure Goal where
  request : Json
  env : Environment
  statement : TheoremVal
  /-- Lake has checked the header's theorems, which here are also proved by `sorry`. -/
  trustsHeader : Bool

def Goal.trusts (goal : Goal) (name : Name) : Bool :=
  goal.trustsHeader && name != goal.statement.name && (goal.env.getModuleIdxFor? name).isNone

def checkAxioms (env : Environment) (cleared : IO.Ref NameSet) (name : Name) : IO Unit := do
  if (← cleared.get).contains name || !env.contains name then return  -- the kernel checks what is new
  let (axioms, _) ← (collectAxioms name : CoreM _).toIO { fileName := "", fileMap := default } { env }
  if let some used := axioms.find? (![``propext, ``Classical.choice, ``Quot.sound].contains ·) then
    throw (.userError s!"it depends on the axiom {used}")
  if (env.getModuleIdxFor? name).isSome then cleared.modify (·.insert name)  -- imports never change

def addChecked (env : Kernel.Environment) (declaration : Declaration) (what : String) : IO Kernel.Environment :=
  match env.addDecl (maxRecDepth.set {} 8192) declaration with
  | .ok env => pure env
  | .error (.declTypeMismatch ..) => throw (.userError s!"the term does not prove {what}")
  | .error error => do throw (.userError (← (error.toMessageData {}).toString))

def mentions (names : List Name) (e : Expr) : Bool :=
  (e.find? fun | .const name _ | .proj name .. => names.contains name | _ => false).isSome

/-- `∀ …, T parameters indices`, as written. `depth` counts the binders above it, of which the parameters are the first. -/
def isOccurrence (names : List Name) (levels : List Level) (parameters depth : Nat) : Expr → Bool
  | .forallE _ domain rest _ => !mentions names domain && isOccurrence names levels parameters (depth + 1) rest
  | e =>
    let arguments := e.getAppArgs
    parameters ≤ depth && names.any (e.getAppFn == .const · levels) && !arguments.any (mentions names) &&
      (List.range parameters).all fun place => arguments[place]? == some (.bvar (depth - 1 - place))

def isPlainConstructor (names : List Name) (levels : List Level) (parameters depth : Nat) : Expr → Bool
  | .forallE _ domain rest _ =>
    (!mentions names domain || isOccurrence names levels parameters depth domain) &&
      isPlainConstructor names levels parameters (depth + 1) rest
  | result => isOccurrence names levels parameters depth result

/-- The published faults all hide a type's sort, or an occurrence of it, behind a reduction or in a nested type. -/
def refuseUnlessPlain : Declaration → IO Unit
  | .inductDecl levels parameters types _ => do
    let isPlain := isPlainConstructor (types.map (·.name)) (levels.map .param) parameters 0
    for type in types do
      let hasPlainSort := match type.type.getForallBody with
        | .sort level => level == .zero || level.isNeverZero
        | _ => false
      unless hasPlainSort && type.ctors.all (isPlain ·.type) do
        throw (.userError s!"{type.name} is nested, or needs a reduction, which the kernel gets wrong before Lean 4.33.1")
  | _ => pure ()

/-- Without `anyInductive`, the kernel has faults by which a crafted inductive type proves `False`. -/
def judge (goal : Goal) (cleared : IO.Ref NameSet) (anyInductive : Bool) (proof : Json) : IO Json := do
  let array (name : String) := IO.ofExcept (proof.getObjVal? name >>= Json.getArr?)
  let mut table : Array Expr := #[]
  for node in ← array "nodes" do
    let e ← IO.ofExcept (exprOfJson table node)
    if let .const name _ := e then
      unless goal.trusts name do checkAxioms goal.env cleared name
    table := table.push e
  let mut env := goal.env.toKernelEnv
  for json in ← array "declarations" do
    let (name, declaration) ← IO.ofExcept (declarationOfJson env table json)
    -- A statement can bring helpers of its own, such as matchers. Ours are the ones that count.
    unless goal.env.contains name do
      unless anyInductive do refuseUnlessPlain declaration
      env ← addChecked env declaration name.toString
  let value ← IO.ofExcept (proof.getObjVal? "root" >>= nodeAt table)
  let name := .num `rlexp 0
  discard <| addChecked env (.thmDecl { goal.statement with name, value, all := [name] }) "the task's statement"
  return Json.mkObj [("proved", true)]

/-! ## Requests -/

structure Worker where
  imported : Command.State
  /-- The parts of the last header, each with the state after it. The theorems of a file share most of them. -/
  header : IO.Ref (Array (String × Command.State))
  skipProofs : Bool
  goal : IO.Ref (Option Goal)
  cleared : IO.Ref NameSet
  anyInductive : Bool

def Worker.afterHeader (worker : Worker) (request : Json) : IO Command.State := do
  let mut state := worker.imported
  for (part, place) in (← IO.ofExcept (request.getObjValAs? (Array String) "header")).zipIdx do
    if let some (_, after) := (← worker.header.get)[place]?.filter (·.1 == part) then
      state := after
    else
      state ← orThrow (← runCommands state part worker.skipProofs)
      worker.header.modify (·.take place |>.push (part, state))
  return state

def Worker.answer (worker : Worker) (request : Json) : IO Json := do
  match ← field request "do" with
  | "elaborate" => elaborate (← worker.afterHeader request) request
  | "header" => worker.afterHeader request *> pure (Json.mkObj [])
  | "state" =>
    if (← worker.goal.get).any (·.request == request) then return Json.mkObj []
    worker.goal.set none
    let header ← worker.afterHeader request
    let state ← orThrow (← runCommands header ((← field request "statement") ++ " := sorry"))
    let statement ← findTheorem header state (← field request "name")
    unless worker.skipProofs do
      statement.type.getUsedConstants.forM (checkAxioms state.env worker.cleared)  -- or no proof could pass
    worker.goal.set (some { request, env := state.env, statement, trustsHeader := worker.skipProofs })
    return Json.mkObj []
  | _ =>
    let some goal ← worker.goal.get | throw (.userError "no statement was given")
    judge goal worker.cleared worker.anyInductive (request.getObjValD "proof")

unsafe def start (request : Json) : IO Worker := do
  initSearchPath (← field request "sysroot")
  enableInitializersExecution
  let (imports, _, log) ← Parser.parseHeader (Parser.mkInputContext (← field request "imports") "imports")
  if let some message ← firstError log then throw (.userError message)
  let level := if HeaderSyntax.isModule imports then .exported else .private
  let env ← importModules (HeaderSyntax.imports imports) {} (leakEnv := true) (loadExts := true) (level := level)
  let env := env.setMainModule (← field request "module").toName |>.setModulePackage (← field request "package")
  -- The elaborator's own kernel check would count for nothing. `addChecked` has options of its own.
  let options := debug.skipKernelTC.set {} ((request.getObjValD "role") == "elaborator")
  let imported := { Command.mkState env {} options with infoState.enabled := false }
  let anyInductive := request.getObjValD "any_inductive" == Json.bool true
  let skipProofs := request.getObjValD "skip_proofs" == Json.bool true
  return { imported, skipProofs, anyInductive, header := ← IO.mkRef #[], goal := ← IO.mkRef none, cleared := ← IO.mkRef {} }

unsafe def main : IO Unit := do
  let (stdin, stdout) := (← IO.getStdin, ← IO.getStdout)
  let reply (json : Json) := stdout.putStrLn json.compress *> stdout.flush
  let failure (error : IO.Error) := Json.mkObj [("error", toString error)]
  let worker ← try start (← IO.ofExcept (Json.parse (← stdin.getLine)))
    catch error => return ← reply (failure error)
  reply (Json.mkObj [])
  repeat
    let line ← stdin.getLine
    if line.isEmpty then break
    reply <| ← try worker.answer (← IO.ofExcept (Json.parse line))
      catch error => pure (failure error)
