//! Compiles and runs scripts.

use std::collections::HashSet;

use bytes::Bytes;
use mlua::{
    Error, Function, HookTriggers, Lua, LuaOptions, MultiValue, Result, StdLib, Table, Value, VmState,
    chunk::ChunkMode,
    state::{GcIncParams, GcMode},
};
use parking_lot::Mutex;

use super::{
    budget::{self, Budget, COLLECT_AT_PERCENT, HEAP_BYTES, Limits, Stop},
    convert,
    errors::{self, CHUNK},
    library::{Commands, Settings},
    redis, sandbox,
    shebang::Flags,
};
use crate::resp::{Protocol, Reply};

const INSTRUCTIONS_PER_CHECK: u32 = 200;
/// An interpreter that has grown past either of these is not used again.
const KEEP_BYTES: usize = 32 << 20;
const KEEP_SCRIPTS: usize = 1000;
const KEEP_INTERPRETERS: usize = 4;

/// One call of a script.
pub struct Invocation<'a> {
    /// The SHA-1 of the source, under which its compiled form is kept.
    pub digest: &'a str,
    pub source: &'a [u8],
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
    /// Functions by digest.
    compiled: Table,
    digests: HashSet<String>,
    xpcall: Function,
    on_error: Function,
}

impl Interpreters {
    /// Gives the error reply for a script that does not compile.
    pub fn check(&self, digest: &str, source: &[u8]) -> Option<Reply> {
        let compiled =
            self.with(|interpreter| interpreter.compile(digest, source).map(|compiled| compiled.err()));
        compiled.unwrap_or_else(|_| Some(Reply::error("ERR the script is too large to compile")))
    }

    pub fn run(
        &self,
        invocation: Invocation<'_>,
        commands: &mut Commands<'_>,
    ) -> std::result::Result<Reply, Stop> {
        self.with(|interpreter| interpreter.run(invocation, commands))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Interpreter) -> Result<T>) -> std::result::Result<T, Stop> {
        let idle = self.0.lock().pop();
        let mut interpreter = idle.map_or_else(Interpreter::new, Ok).map_err(|_| Stop::Memory)?;
        let result = work(&mut interpreter);
        let stopped = interpreter.lua.remove_app_data::<Budget>().and_then(|budget| budget.stopped);
        let is_small = interpreter.lua.used_memory() < KEEP_BYTES && interpreter.digests.len() < KEEP_SCRIPTS;
        if is_small && self.0.lock().len() < KEEP_INTERPRETERS {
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
        // A handler that raises an error is called again with it, so this one never does.
        let on_error = lua.create_function(|lua, error| Ok(errors::uncaught(lua, error).ok()))?;
        Ok(Self {
            compiled: lua.create_table()?,
            digests: HashSet::new(),
            lua,
            globals,
            redis,
            xpcall,
            on_error,
        })
    }

    fn compile(&mut self, digest: &str, source: &[u8]) -> Result<std::result::Result<Function, Reply>> {
        if self.digests.contains(digest) {
            return self.compiled.raw_get(digest).map(Ok);
        }
        let code = match Flags::of(source) {
            Ok((_, code)) => code,
            Err(error) => return Ok(Err(Reply::Error(error))),
        };
        match self.lua.load(code).set_name(CHUNK).set_mode(ChunkMode::Text).into_function() {
            Ok(function) => {
                self.compiled.raw_set(digest, &function)?;
                self.digests.insert(digest.to_owned());
                Ok(Ok(function))
            }
            Err(Error::SyntaxError { message, .. }) => {
                Ok(Err(Reply::Error(format!("ERR Error compiling script (new function): {message}"))))
            }
            Err(error) => Err(error),
        }
    }

    fn run(&mut self, invocation: Invocation<'_>, commands: &mut Commands<'_>) -> Result<Reply> {
        let Invocation { digest, source, keys, args, seed, limits } = invocation;
        let function = match self.compile(digest, source)? {
            Ok(function) => function,
            Err(error) => return Ok(error),
        };
        let lua = &self.lua;
        lua.set_app_data(Budget::new(limits));
        lua.set_app_data(Settings { protocol: Protocol::Resp2, seed, json: Default::default() });
        for (name, strings) in [("KEYS", keys), ("ARGV", args)] {
            let table = lua.create_table_with_capacity(strings.len(), 0)?;
            (1..)
                .zip(strings)
                .try_for_each(|(place, text)| table.raw_seti(place, lua.create_string(text)?))?;
            self.globals.raw_set(name, table)?;
        }
        let commands = std::cell::RefCell::new(commands);
        let (succeeded, value): (bool, Value) = lua.scope(|scope| {
            for (name, raises) in [("call", true), ("pcall", false)] {
                let commands = &commands;
                let call = move |lua: &Lua, args: MultiValue| {
                    redis::call(lua, args, raises, &mut **commands.borrow_mut())
                };
                self.redis.raw_set(name, scope.create_function(call)?)?;
            }
            self.xpcall.call((function, &self.on_error))
        })?;
        if succeeded {
            return convert::to_reply(lua, value);
        }
        match errors::visible(lua, value)? {
            Value::String(reply) => Ok(Reply::Error(reply.to_string_lossy())),
            _ => Ok(Reply::error("ERR unknown error")),
        }
    }
}
