//! Compiles and runs scripts.

use ahash::HashMap;
use bytes::Bytes;
use mlua::{
    Error, Function, HookTriggers, Lua, LuaOptions, LuaString, Result, StdLib, Table, Value, VmState,
    chunk::ChunkMode,
    state::{GcIncParams, GcMode},
};
use parking_lot::Mutex;

use super::{
    budget::{self, Budget, COLLECT_AT_PERCENT, HEAP_BYTES, Limits, Stop},
    convert,
    errors::{self, CHUNK, LIBRARY_CHUNK},
    functions::{library_name, register},
    library::{COMMANDS, Commands, Settings},
    redis, sandbox,
    shebang::Flags,
};
use crate::{
    limits::ARGUMENT_OVERHEAD_BYTES,
    pb,
    resp::{Protocol, Reply},
};

const INSTRUCTIONS_PER_CHECK: u32 = 200;
/// An interpreter that has grown past either of these is not used again.
const KEEP_BYTES: usize = 32 << 20;
const KEEP_SCRIPTS: usize = 1000;
const KEEP_INTERPRETERS: usize = 4;
/// Lua collects whenever its memory has grown by half. This much that is never freed keeps a small heap from doing so all the time.
const BALLAST_BYTES: usize = 512 << 10;
/// For the code that runs when a library is loaded.
const LOADING_STEPS: u64 = 10_000_000;

/// One call of a script.
pub struct Invocation<'a> {
    /// The SHA-1 of the source, under which its compiled form is kept.
    pub digest: &'a str,
    pub source: &'a [u8],
    /// If the source is a library: which of its functions to call.
    pub function: Option<&'a str>,
    pub keys: &'a [Bytes],
    pub args: &'a [Bytes],
    /// For `math.random`.
    pub seed: u64,
    pub limits: Limits,
}

/// Idle interpreters, which keep what they have compiled.
#[derive(Default)]
pub struct Interpreters(Mutex<Vec<Interpreter>>);

struct Interpreter {
    lua: Lua,
    /// What scripts see through a table that they cannot change.
    globals: Table,
    redis: Table,
    /// By digest: a script's function, or a table of a library's.
    compiled: HashMap<String, Value>,
    /// `KEYS` and `ARGV`.
    input_names: [LuaString; 2],
    xpcall: Function,
    bind: Function,
    on_error: Function,
}

impl Interpreters {
    /// Gives the error reply for a script that does not compile.
    pub fn check(&self, digest: &str, source: &[u8]) -> Option<Reply> {
        let compiled =
            self.with(|interpreter| interpreter.compile(digest, source).map(|compiled| compiled.err()));
        compiled.unwrap_or_else(|_| Some(Reply::error("ERR the script is too large to compile")))
    }

    /// Gives the functions that a library registers, or the error reply.
    pub fn check_library(&self, source: &[u8]) -> std::result::Result<Vec<pb::Function>, Reply> {
        let loaded = self.with(|interpreter| {
            interpreter.begin(Limits { steps: LOADING_STEPS, deadline: None, killed: None }, 0, [None; 2])?;
            interpreter.load_library(source)
        });
        match loaded.unwrap_or(Err(Reply::error("ERR the library takes too much time or memory to load")))? {
            (_, functions) if functions.is_empty() => Err(Reply::error("ERR No functions registered")),
            (_, functions) => Ok(functions),
        }
    }

    pub fn run(
        &self,
        invocation: Invocation<'_>,
        commands: &mut Commands<'_>,
    ) -> std::result::Result<Reply, Stop> {
        let library = invocation.function.map(|_| invocation.digest);
        self.with(|interpreter| {
            let reply = interpreter.run(invocation, commands);
            // A function that was cut off may have left its library's variables half changed.
            let is_stopped =
                || interpreter.lua.app_data_ref::<Budget>().is_some_and(|it| it.stopped.is_some());
            if let Some(library) = library.filter(|_| is_stopped()) {
                interpreter.compiled.remove(library);
            }
            reply
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Interpreter) -> Result<T>) -> std::result::Result<T, Stop> {
        let idle = self.0.lock().pop();
        let mut interpreter = idle.map_or_else(Interpreter::new, Ok).map_err(|_| Stop::Memory)?;
        let result = work(&mut interpreter);
        let stopped = interpreter.lua.remove_app_data::<Budget>().and_then(|budget| budget.stopped);
        let is_small =
            interpreter.lua.used_memory() < KEEP_BYTES && interpreter.compiled.len() < KEEP_SCRIPTS;
        if is_small && (result.is_ok() || stopped.is_some()) && self.0.lock().len() < KEEP_INTERPRETERS {
            self.0.lock().push(interpreter);
        }
        // Outside a script's protected call, only running out of memory or of stack can fail.
        stopped.map_or_else(|| result.or(Err(Stop::Memory)), Err)
    }
}

impl Interpreter {
    fn new() -> Result<Self> {
        let lua = Lua::new_with(StdLib::TABLE | StdLib::STRING | StdLib::MATH, LuaOptions::new())?;
        let xpcall = lua.globals().get("xpcall")?;
        let redis = redis::library(&lua)?;
        let globals = sandbox::install(&lua, &redis)?;
        let checks = HookTriggers::new().every_nth_instruction(INSTRUCTIONS_PER_CHECK);
        lua.set_global_hook(checks, |lua, _| {
            budget::check_memory(lua)?;
            budget::charge(lua, INSTRUCTIONS_PER_CHECK.into()).map(|()| VmState::Continue)
        })?;
        lua.set_memory_limit(HEAP_BYTES)?;
        // A multiplier of zero makes each collection a whole one. In small steps it falls behind large strings.
        lua.gc_set_mode(GcMode::Incremental(
            GcIncParams::default().pause(COLLECT_AT_PERCENT).step_multiplier(0),
        ));
        lua.set_named_registry_value("ballast", lua.create_string(vec![0; BALLAST_BYTES])?)?;
        // A handler that raises an error is called again with it, so this one never does.
        let on_error = lua.create_function(|lua, error| Ok(errors::uncaught(lua, error).ok()))?;
        Ok(Self {
            compiled: HashMap::default(),
            input_names: [lua.create_string("KEYS")?, lua.create_string("ARGV")?],
            bind: lua
                .load("local call, keys, args = ... return function() return call(keys, args) end")
                .into_function()?,
            lua,
            globals,
            redis,
            xpcall,
            on_error,
        })
    }

    fn compile(&mut self, digest: &str, source: &[u8]) -> Result<std::result::Result<Function, Reply>> {
        if let Some(Value::Function(function)) = self.compiled.get(digest) {
            return Ok(Ok(function.clone()));
        }
        let code = match Flags::of(source) {
            Ok((_, code)) => code,
            Err(error) => return Ok(Err(Reply::Error(error))),
        };
        match self.lua.load(code).set_name(CHUNK).set_mode(ChunkMode::Text).into_function() {
            Ok(function) => {
                self.compiled.insert(digest.to_owned(), Value::Function(function.clone()));
                Ok(Ok(function))
            }
            Err(Error::SyntaxError { message, .. }) => {
                Ok(Err(Reply::Error(format!("ERR Error compiling script (new function): {message}"))))
            }
            Err(error) => Err(error),
        }
    }

    /// Forgets all that the last run was given. `inputs` are the values of `KEYS` and `ARGV`.
    fn begin(&self, limits: Limits, seed: u64, inputs: [Option<&Table>; 2]) -> Result<()> {
        self.lua.set_app_data(Budget::new(limits));
        self.lua.set_app_data(Settings { protocol: Protocol::Resp2, seed, json: Default::default() });
        self.input_names.iter().zip(inputs).try_for_each(|(name, input)| self.globals.raw_set(name, input))
    }

    /// Runs a library's code, and gives the table of its callbacks.
    fn load_library(&self, source: &[u8]) -> Result<std::result::Result<(Table, Vec<pb::Function>), Reply>> {
        let (lua, refused) = (&self.lua, |error| Ok(Err(Reply::Error(error))));
        let code = match library_name(source) {
            Ok((_, code)) => code,
            Err(error) => return refused(error),
        };
        let code = match lua.load(code).set_name(LIBRARY_CHUNK).set_mode(ChunkMode::Text).into_function() {
            Err(Error::SyntaxError { message, .. }) => {
                return refused(format!("ERR Error compiling function: {message}"));
            }
            code => code?,
        };
        let (callbacks, mut functions) = (lua.create_table()?, Vec::new());
        let calls = redis::CALLS.map(|name| self.redis.raw_get::<Function>(name));
        redis::CALLS.into_iter().try_for_each(|name| self.redis.raw_set(name, Value::Nil))?;
        let ran: Result<(bool, Option<String>)> = lua.scope(|scope| {
            let add = |lua: &Lua, args| register(lua, &callbacks, &mut functions, args);
            self.redis.raw_set("register_function", scope.create_function_mut(add)?)?;
            let (succeeded, value): (bool, Value) = self.xpcall.call((code, &self.on_error))?;
            Ok((succeeded, value.as_string().map(|text| text.to_string_lossy())))
        });
        self.redis.raw_set("register_function", Value::Nil)?;
        redis::CALLS.into_iter().zip(calls).try_for_each(|(name, call)| self.redis.raw_set(name, call?))?;
        match ran? {
            (true, _) => Ok(Ok((callbacks, functions))),
            (_, error) => refused(format!("ERR Error registering functions: {}", error.unwrap_or_default())),
        }
    }

    fn callback(
        &mut self,
        digest: &str,
        source: &[u8],
        name: &str,
    ) -> Result<std::result::Result<Function, Reply>> {
        let callbacks = match self.compiled.get(digest) {
            Some(Value::Table(callbacks)) => callbacks.clone(),
            _ => match self.load_library(source)? {
                Ok((callbacks, _)) => {
                    self.compiled.insert(digest.to_owned(), Value::Table(callbacks.clone()));
                    callbacks
                }
                Err(error) => return Ok(Err(error)),
            },
        };
        let callback: Option<_> = callbacks.raw_get(name.to_ascii_lowercase())?;
        Ok(callback.ok_or_else(|| Reply::error("ERR Function not found")))
    }

    fn run(&mut self, invocation: Invocation<'_>, commands: &mut Commands<'_>) -> Result<Reply> {
        let Invocation { digest, source, function: name, keys, args, seed, limits } = invocation;
        let table_of = |strings: &[Bytes]| -> Result<Table> {
            let table = self.lua.create_table_with_capacity(strings.len(), 0)?;
            (1..)
                .zip(strings)
                .try_for_each(|(place, text)| table.raw_seti(place, self.lua.create_string(text)?))?;
            Ok(table)
        };
        let bytes = keys.iter().chain(args).map(|text| text.len() + ARGUMENT_OVERHEAD_BYTES).sum();
        let (keys, args) = budget::allocate(&self.lua, bytes, || {
            let (keys, args) = (table_of(keys)?, table_of(args)?);
            self.begin(limits, seed, [&keys, &args].map(|input| name.is_none().then_some(input)))?;
            Ok((keys, args))
        })?;
        let function = match name {
            Some(name) => self.callback(digest, source, name)?,
            None => self.compile(digest, source)?,
        };
        let function = match function {
            // Lua's `xpcall` passes no arguments on.
            Ok(function) if name.is_some() => self.bind.call((function, keys, args))?,
            Ok(function) => function,
            Err(error) => return Ok(error),
        };
        let lua = &self.lua;
        let (succeeded, value): (bool, Value) =
            COMMANDS.set(commands, || self.xpcall.call((function, &self.on_error)))?;
        if succeeded {
            return convert::to_reply(lua, value);
        }
        match errors::visible(lua, value)? {
            Value::String(reply) => Ok(Reply::Error(reply.to_string_lossy())),
            _ => Ok(Reply::error("ERR unknown error")),
        }
    }
}
