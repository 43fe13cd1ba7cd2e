//! Every command that the store knows.

use std::{collections::HashMap, sync::LazyLock};

use bytes::Bytes;
use shardwright_replica::Level;

use super::{bits, counters, hashes, keys, strings};
use crate::{
    data::{Keyspace, Result},
    resp::Reply,
};

/// Gets all the arguments, the command's name included, once their number has been checked.
pub type Handler = fn(&mut Keyspace<'_>, &[Bytes]) -> Result<Reply>;

pub struct Spec {
    pub name: &'static str,
    /// The number of arguments with the name, or the least number if negative.
    pub arity: i32,
    pub keys: Keys,
    pub action: Action,
    /// The feature level from which a group takes it.
    pub level: Level,
}

/// The first key, the last (-1 for the last argument) and the step between them. All zero for no keys.
#[derive(Clone, Copy)]
pub struct Keys(pub i32, pub i32, pub i32);

#[derive(Clone, Copy)]
pub enum Action {
    Read(Handler),
    Write(Handler),
    /// About all the shards that this group serves.
    Group(GroupCommand),
    /// Shapes how other commands are run.
    Control(Control),
    /// Answered from what the connection and the node know.
    Local(Local),
}

#[derive(Clone, Copy, PartialEq)]
pub enum GroupCommand {
    DbSize,
    Flush,
    Keys,
    Scan,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Control {
    Multi,
    Exec,
    Discard,
    Watch,
    Once,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Local {
    Auth,
    Client,
    Cluster,
    Command,
    Config,
    Echo,
    Hello,
    Info,
    /// Every read is linearizable and goes to the leader, so `READONLY` changes nothing.
    NoEffect,
    Ping,
    Quit,
    Reset,
    Select,
    Time,
    Unwatch,
}

const NONE: Keys = Keys(0, 0, 0);
const ONE: Keys = Keys(1, 1, 1);
const TWO: Keys = Keys(1, 2, 1);
const ALL: Keys = Keys(1, -1, 1);
const PAIRS: Keys = Keys(1, -1, 2);

macro_rules! table {
    ($($level:path { $($name:literal $arity:literal $keys:expr, $kind:ident($action:expr);)* })*) => {
        &[$($(Spec { name: $name, arity: $arity, keys: $keys, action: Action::$kind($action), level: $level },)*)*]
    };
}

pub static COMMANDS: &[Spec] = table! {
    Level::ONE {
        "get" 2 ONE, Read(strings::get);
        "set" -3 ONE, Write(strings::set);
        "append" 3 ONE, Write(strings::append);
        "setnx" 3 ONE, Write(strings::msetnx);
        "setex" 4 ONE, Write(strings::setex::<1000>);
        "psetex" 4 ONE, Write(strings::setex::<1>);
        "getset" 3 ONE, Write(strings::getset);
        "getdel" 2 ONE, Write(strings::getdel);
        "getex" -2 ONE, Write(strings::getex);
        "mget" -2 ALL, Read(strings::mget);
        "mset" -3 PAIRS, Write(strings::mset);
        "msetnx" -3 PAIRS, Write(strings::msetnx);
        "strlen" 2 ONE, Read(strings::strlen);
        "getrange" 4 ONE, Read(strings::getrange);
        "setrange" 4 ONE, Write(strings::setrange);
        "delifeq" 3 ONE, Write(strings::delifeq);

        "incr" 2 ONE, Write(counters::incr);
        "decr" 2 ONE, Write(counters::decr);
        "incrby" 3 ONE, Write(counters::incrby);
        "decrby" 3 ONE, Write(counters::decrby);
        "incrbyfloat" 3 ONE, Write(counters::incrbyfloat);

        "del" -2 ALL, Write(keys::del);
        "unlink" -2 ALL, Write(keys::del);
        "exists" -2 ALL, Read(keys::exists);
        "type" 2 ONE, Read(keys::type_of);
        "rename" 3 TWO, Write(keys::rename::<true>);
        "renamenx" 3 TWO, Write(keys::rename::<false>);
        "expire" -3 ONE, Write(keys::expire::<1000, true>);
        "pexpire" -3 ONE, Write(keys::expire::<1, true>);
        "expireat" -3 ONE, Write(keys::expire::<1000, false>);
        "pexpireat" -3 ONE, Write(keys::expire::<1, false>);
        "ttl" 2 ONE, Read(keys::ttl::<1000, true>);
        "pttl" 2 ONE, Read(keys::ttl::<1, true>);
        "expiretime" 2 ONE, Read(keys::ttl::<1000, false>);
        "pexpiretime" 2 ONE, Read(keys::ttl::<1, false>);
        "persist" 2 ONE, Write(keys::persist);
        "scan" -2 NONE, Group(GroupCommand::Scan);
        "keys" 2 NONE, Group(GroupCommand::Keys);
        "dbsize" 1 NONE, Group(GroupCommand::DbSize);
        "flushall" -1 NONE, Group(GroupCommand::Flush);
        "flushdb" -1 NONE, Group(GroupCommand::Flush);

        "hset" -4 ONE, Write(hashes::hset);
        "hmset" -4 ONE, Write(hashes::hmset);
        "hsetnx" 4 ONE, Write(hashes::hsetnx);
        "hget" 3 ONE, Read(hashes::hget);
        "hmget" -3 ONE, Read(hashes::hmget);
        "hdel" -3 ONE, Write(hashes::hdel);
        "hgetall" 2 ONE, Read(hashes::hgetall);
        "hkeys" 2 ONE, Read(hashes::hkeys);
        "hvals" 2 ONE, Read(hashes::hvals);
        "hlen" 2 ONE, Read(hashes::hlen);
        "hexists" 3 ONE, Read(hashes::hexists);
        "hstrlen" 3 ONE, Read(hashes::hstrlen);
        "hincrby" 4 ONE, Write(counters::hincrby);
        "hincrbyfloat" 4 ONE, Write(counters::hincrbyfloat);
        "hscan" -3 ONE, Read(hashes::hscan);

        "multi" 1 NONE, Control(Control::Multi);
        "exec" 1 NONE, Control(Control::Exec);
        "discard" 1 NONE, Control(Control::Discard);
        "watch" -2 ALL, Control(Control::Watch);
        "unwatch" 1 NONE, Local(Local::Unwatch);
        "once" -5 Keys(4, 4, 1), Control(Control::Once);

        "hello" -1 NONE, Local(Local::Hello);
        "auth" -2 NONE, Local(Local::Auth);
        "ping" -1 NONE, Local(Local::Ping);
        "echo" 2 NONE, Local(Local::Echo);
        "quit" -1 NONE, Local(Local::Quit);
        "reset" 1 NONE, Local(Local::Reset);
        "select" 2 NONE, Local(Local::Select);
        "time" 1 NONE, Local(Local::Time);
        "client" -2 NONE, Local(Local::Client);
        "command" -1 NONE, Local(Local::Command);
        "info" -1 NONE, Local(Local::Info);
        "config" -2 NONE, Local(Local::Config);
        "readonly" 1 NONE, Local(Local::NoEffect);
        "readwrite" 1 NONE, Local(Local::NoEffect);
        "cluster" -2 NONE, Local(Local::Cluster);
    }
    Level::TWO {
        "getbit" 3 ONE, Read(bits::getbit);
        "setbit" 4 ONE, Write(bits::setbit);
    }
};

/// The command of that name, in any letter case.
pub fn find(name: &[u8]) -> Option<&'static Spec> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Spec>> =
        LazyLock::new(|| COMMANDS.iter().map(|spec| (spec.name.as_bytes(), spec)).collect());
    let mut buffer = [0; 16];
    let lower = buffer.get_mut(..name.len())?;
    lower.copy_from_slice(name);
    lower.make_ascii_lowercase();
    BY_NAME.get(&*lower).copied()
}

/// The command that `args` is a well-formed call of, or the error for it.
pub fn resolve(args: &[Bytes]) -> std::result::Result<&'static Spec, String> {
    let name = args.first().map_or(&[][..], |name| name);
    let Some(spec) = find(name) else {
        let mut quoted = String::new();
        for arg in args.iter().skip(1) {
            if quoted.len() >= 128 {
                break;
            }
            quoted += &format!("'{}' ", super::args::excerpt(arg, 128 - quoted.len()));
        }
        return Err(format!(
            "ERR unknown command '{}', with args beginning with: {quoted}",
            super::args::excerpt(name, 128)
        ));
    };
    let count = args.len() as i32;
    if count == spec.arity || (spec.arity < 0 && count >= -spec.arity) {
        Ok(spec)
    } else {
        Err(super::args::wrong_arity(spec.name))
    }
}

impl Spec {
    /// Whether its cost can grow with the size of its key.
    pub fn scans(&self) -> bool {
        matches!(self.name, "hgetall" | "hkeys" | "hvals" | "hscan")
    }

    /// Whether a call may make the data larger, so that a group with a nearly full disk refuses it. ONCE always stores
    /// a record.
    pub fn adds_data(&self) -> bool {
        let only_deletes = matches!(
            self.name,
            "del"
                | "unlink"
                | "getdel"
                | "delifeq"
                | "hdel"
                | "expire"
                | "pexpire"
                | "expireat"
                | "pexpireat"
        );
        matches!(self.action, Action::Write(_) | Action::Control(Control::Once)) && !only_deletes
    }

    /// The feature level that a call needs. ONCE needs that of the command that it wraps.
    pub fn level_with(&self, args: &[Bytes]) -> Level {
        let wrapped = args.get(3).filter(|_| matches!(self.action, Action::Control(Control::Once)));
        wrapped.and_then(|name| find(name)).map_or(self.level, |wrapped| wrapped.level)
    }
}

impl Keys {
    pub fn of(self, args: &[Bytes]) -> impl Iterator<Item = &Bytes> {
        let Self(first, last, step) = self;
        let end = match last {
            0 => 0,
            ..0 => args.len(),
            last => last as usize + 1,
        };
        args.iter().take(end).skip(first as usize).step_by(step.max(1) as usize)
    }
}
