//! Every command that the store knows.

use std::sync::LazyLock;

use ahash::HashMap;
use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    args::{excerpt, timeout, unknown_subcommand, word, wrong_arity},
    bitfield, bits, counters, hashes,
    key_specs::Keys::{self, Counted, DestinationAndCounted, Fixed},
    keys, keyspace, lcs,
    lists::{self, LEFT, RIGHT},
    sets::{self, DIFFERENCE, INTERSECTION, UNION},
    sort,
    sorted_sets::{
        combine,
        members::{self, MAX, MIN},
        ranges::{self, BY_LEX, BY_RANK, BY_SCORE},
    },
    streams::{entries, groups, info, pending, read},
    strings,
};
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
    flags: u8,
}

/// Its cost can grow with the size of its key.
const SCANS: u8 = 1;
/// It never makes the data larger.
const FREES: u8 = 2;
/// Outside a transaction or a script, it waits until it has something to give.
const BLOCKS: u8 = 4;
/// Its first argument is a subcommand.
const CONTAINER: u8 = 8;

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
    /// Runs a script.
    Eval(Eval),
    /// Changes what the connection is subscribed to.
    Subscription(Subscription),
}

#[derive(Clone, Copy)]
pub struct Eval {
    pub by_digest: bool,
    pub may_write: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Channel,
    Pattern,
    ShardChannel,
}

#[derive(Clone, Copy)]
pub enum Subscription {
    Start(Topic),
    End(Topic),
}

#[derive(Clone, Copy, PartialEq)]
pub enum GroupCommand {
    DbSize,
    Flush,
    Keys,
    RandomKey,
    Scan,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Control {
    Multi,
    Exec,
    Discard,
    Watch,
    Once,
    Script,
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
    Help,
    Info,
    Latency,
    /// Every read is linearizable and goes to the leader, so `READONLY` changes nothing.
    NoEffect,
    Ping,
    Publish(Topic),
    Pubsub,
    Quit,
    Reset,
    Role,
    Select,
    Slowlog,
    Time,
    Unwatch,
    Wait,
    WaitAof,
}

const NONE: Keys = Fixed(0, 0, 0);
const ONE: Keys = Fixed(1, 1, 1);
const TWO: Keys = Fixed(1, 2, 1);
const ALL: Keys = Fixed(1, -1, 1);
const SECOND: Keys = Fixed(2, 2, 1);
const ALL_BUT_LAST: Keys = Fixed(1, -2, 1);
const PAIRS: Keys = Fixed(1, -1, 2);

macro_rules! table {
    ($($level:path { $($name:literal $arity:literal $keys:expr, $kind:ident($action:expr) $(, $flag:ident)*;)* })*) => {
        &[$($(Spec { name: $name, arity: $arity, keys: $keys, action: Action::$kind($action), level: $level, flags: 0 $(| $flag)* },)*)*]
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
        "getdel" 2 ONE, Write(strings::getdel), FREES;
        "getex" -2 ONE, Write(strings::getex);
        "mget" -2 ALL, Read(strings::mget);
        "mset" -3 PAIRS, Write(strings::mset);
        "msetnx" -3 PAIRS, Write(strings::msetnx);
        "strlen" 2 ONE, Read(strings::strlen);
        "getrange" 4 ONE, Read(strings::getrange);
        "setrange" 4 ONE, Write(strings::setrange);
        "delifeq" 3 ONE, Write(strings::delifeq), FREES;

        "incr" 2 ONE, Write(counters::incr);
        "decr" 2 ONE, Write(counters::decr);
        "incrby" 3 ONE, Write(counters::incrby);
        "decrby" 3 ONE, Write(counters::decrby);
        "incrbyfloat" 3 ONE, Write(counters::incrbyfloat);

        "del" -2 ALL, Write(keys::del), FREES;
        "unlink" -2 ALL, Write(keys::del), FREES;
        "exists" -2 ALL, Read(keys::exists);
        "type" 2 ONE, Read(keys::type_of);
        "rename" 3 TWO, Write(keys::rename::<true>);
        "renamenx" 3 TWO, Write(keys::rename::<false>);
        "expire" -3 ONE, Write(keys::expire::<1000, true>), FREES;
        "pexpire" -3 ONE, Write(keys::expire::<1, true>), FREES;
        "expireat" -3 ONE, Write(keys::expire::<1000, false>), FREES;
        "pexpireat" -3 ONE, Write(keys::expire::<1, false>), FREES;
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
        "hdel" -3 ONE, Write(hashes::hdel), FREES;
        "hgetall" 2 ONE, Read(hashes::hgetall), SCANS;
        "hkeys" 2 ONE, Read(hashes::hkeys), SCANS;
        "hvals" 2 ONE, Read(hashes::hvals), SCANS;
        "hlen" 2 ONE, Read(hashes::hlen);
        "hexists" 3 ONE, Read(hashes::hexists);
        "hstrlen" 3 ONE, Read(hashes::hstrlen);
        "hincrby" 4 ONE, Write(counters::hincrby);
        "hincrbyfloat" 4 ONE, Write(counters::hincrbyfloat);
        "hscan" -3 ONE, Read(hashes::hscan), SCANS;

        "multi" 1 NONE, Control(Control::Multi);
        "exec" 1 NONE, Control(Control::Exec);
        "discard" 1 NONE, Control(Control::Discard);
        "watch" -2 ALL, Control(Control::Watch);
        "unwatch" 1 NONE, Local(Local::Unwatch);
        "once" -5 Fixed(4, 4, 1), Control(Control::Once);

        "hello" -1 NONE, Local(Local::Hello);
        "auth" -2 NONE, Local(Local::Auth);
        "ping" -1 NONE, Local(Local::Ping);
        "echo" 2 NONE, Local(Local::Echo);
        "quit" -1 NONE, Local(Local::Quit);
        "reset" 1 NONE, Local(Local::Reset);
        "select" 2 NONE, Local(Local::Select);
        "time" 1 NONE, Local(Local::Time);
        "client" -2 NONE, Local(Local::Client), CONTAINER;
        "command" -1 NONE, Local(Local::Command), CONTAINER;
        "info" -1 NONE, Local(Local::Info);
        "config" -2 NONE, Local(Local::Config), CONTAINER;
        "readonly" 1 NONE, Local(Local::NoEffect);
        "readwrite" 1 NONE, Local(Local::NoEffect);
        "role" 1 NONE, Local(Local::Role);
        "slowlog" -2 NONE, Local(Local::Slowlog), CONTAINER;
        "latency" -2 NONE, Local(Local::Latency), CONTAINER;
        "wait" 3 NONE, Local(Local::Wait);
        "waitaof" 4 NONE, Local(Local::WaitAof);
        "cluster" -2 NONE, Local(Local::Cluster), CONTAINER;
    }
    Level::TWO {
        "getbit" 3 ONE, Read(bits::getbit);
        "setbit" 4 ONE, Write(bits::setbit);
        "bitcount" -2 ONE, Read(bits::bitcount), SCANS;
        "bitpos" -3 ONE, Read(bits::bitpos), SCANS;
        "bitop" -4 Fixed(2, -1, 1), Write(bits::bitop), SCANS;
        "bitfield" -2 ONE, Write(bitfield::bitfield::<true>);
        "bitfield_ro" -2 ONE, Read(bitfield::bitfield::<false>);

        "substr" 4 ONE, Read(strings::getrange);
        "lcs" -3 TWO, Read(lcs::lcs), SCANS;
        "hrandfield" -2 ONE, Read(hashes::hrandfield), SCANS;
        "hgetdel" -5 ONE, Write(hashes::hgetdel), FREES;
        "touch" -2 ALL, Read(keys::exists);
        "copy" -3 TWO, Write(keys::copy), SCANS;
        "move" 3 ONE, Write(keys::move_key);
        "object" -2 SECOND, Read(keys::object), CONTAINER;
        "memory" -2 SECOND, Read(keys::memory), CONTAINER;
        "randomkey" 1 NONE, Group(GroupCommand::RandomKey);
        "sort" -2 Keys::Sort, Write(sort::sort::<true>), SCANS;
        "sort_ro" -2 ONE, Read(sort::sort::<false>), SCANS;

        "lpush" -3 ONE, Write(lists::push::<LEFT, true>);
        "rpush" -3 ONE, Write(lists::push::<RIGHT, true>);
        "lpushx" -3 ONE, Write(lists::push::<LEFT, false>);
        "rpushx" -3 ONE, Write(lists::push::<RIGHT, false>);
        "lpop" -2 ONE, Write(lists::pop::<LEFT>), FREES;
        "rpop" -2 ONE, Write(lists::pop::<RIGHT>), FREES;
        "blpop" -3 ALL_BUT_LAST, Write(lists::bpop::<LEFT>), FREES, BLOCKS;
        "brpop" -3 ALL_BUT_LAST, Write(lists::bpop::<RIGHT>), FREES, BLOCKS;
        "lmpop" -4 Counted(1), Write(lists::lmpop::<false>), FREES;
        "blmpop" -5 Counted(2), Write(lists::lmpop::<true>), FREES, BLOCKS;
        "lmove" 5 TWO, Write(lists::lmove);
        "blmove" 6 TWO, Write(lists::lmove), BLOCKS;
        "rpoplpush" 3 TWO, Write(lists::lmove);
        "brpoplpush" 4 TWO, Write(lists::lmove), BLOCKS;
        "llen" 2 ONE, Read(lists::llen);
        "lrange" 4 ONE, Read(lists::lrange), SCANS;
        "lindex" 3 ONE, Read(lists::lindex);
        "lpos" -3 ONE, Read(lists::lpos), SCANS;
        "lset" 4 ONE, Write(lists::lset);
        "linsert" 5 ONE, Write(lists::linsert), SCANS;
        "lrem" 4 ONE, Write(lists::lrem), FREES, SCANS;
        "ltrim" 4 ONE, Write(lists::ltrim), FREES, SCANS;

        "sadd" -3 ONE, Write(sets::sadd);
        "srem" -3 ONE, Write(sets::srem), FREES;
        "smove" 4 TWO, Write(sets::smove);
        "spop" -2 ONE, Write(sets::spop), FREES;
        "scard" 2 ONE, Read(sets::scard);
        "sismember" 3 ONE, Read(sets::sismember);
        "smismember" -3 ONE, Read(sets::smismember);
        "smembers" 2 ONE, Read(sets::smembers), SCANS;
        "srandmember" -2 ONE, Read(sets::srandmember), SCANS;
        "sscan" -3 ONE, Read(sets::sscan), SCANS;
        "sunion" -2 ALL, Read(sets::combined::<UNION>), SCANS;
        "sinter" -2 ALL, Read(sets::combined::<INTERSECTION>), SCANS;
        "sdiff" -2 ALL, Read(sets::combined::<DIFFERENCE>), SCANS;
        "sintercard" -3 Counted(1), Read(sets::sintercard), SCANS;
        "sunionstore" -3 ALL, Write(sets::store_combined::<UNION>), SCANS;
        "sinterstore" -3 ALL, Write(sets::store_combined::<INTERSECTION>), SCANS;
        "sdiffstore" -3 ALL, Write(sets::store_combined::<DIFFERENCE>), SCANS;

        "zadd" -4 ONE, Write(members::zadd::<false>);
        "zincrby" 4 ONE, Write(members::zadd::<true>);
        "zrem" -3 ONE, Write(members::zrem), FREES;
        "zcard" 2 ONE, Read(members::zcard);
        "zscore" 3 ONE, Read(members::zscore);
        "zmscore" -3 ONE, Read(members::zmscore);
        "zrank" -3 ONE, Read(members::zrank::<MIN>);
        "zrevrank" -3 ONE, Read(members::zrank::<MAX>);
        "zpopmin" -2 ONE, Write(members::zpop::<MIN>), FREES;
        "zpopmax" -2 ONE, Write(members::zpop::<MAX>), FREES;
        "bzpopmin" -3 ALL_BUT_LAST, Write(members::bzpop::<MIN>), FREES, BLOCKS;
        "bzpopmax" -3 ALL_BUT_LAST, Write(members::bzpop::<MAX>), FREES, BLOCKS;
        "zmpop" -4 Counted(1), Write(members::zmpop::<false>), FREES;
        "bzmpop" -5 Counted(2), Write(members::zmpop::<true>), FREES, BLOCKS;
        "zrandmember" -2 ONE, Read(members::zrandmember), SCANS;
        "zscan" -3 ONE, Read(members::zscan), SCANS;
        "zrange" -4 ONE, Read(ranges::zrange), SCANS;
        "zrevrange" -4 ONE, Read(ranges::fixed::<BY_RANK, true>), SCANS;
        "zrangebyscore" -4 ONE, Read(ranges::fixed::<BY_SCORE, false>), SCANS;
        "zrevrangebyscore" -4 ONE, Read(ranges::fixed::<BY_SCORE, true>), SCANS;
        "zrangebylex" -4 ONE, Read(ranges::fixed::<BY_LEX, false>), SCANS;
        "zrevrangebylex" -4 ONE, Read(ranges::fixed::<BY_LEX, true>), SCANS;
        "zrangestore" -5 TWO, Write(ranges::zrangestore), SCANS;
        "zcount" 4 ONE, Read(ranges::count::<BY_SCORE>);
        "zlexcount" 4 ONE, Read(ranges::count::<BY_LEX>);
        "zremrangebyrank" 4 ONE, Write(ranges::remove::<BY_RANK>), FREES, SCANS;
        "zremrangebyscore" 4 ONE, Write(ranges::remove::<BY_SCORE>), FREES, SCANS;
        "zremrangebylex" 4 ONE, Write(ranges::remove::<BY_LEX>), FREES, SCANS;
        "zunion" -3 Counted(1), Read(combine::combined::<UNION>), SCANS;
        "zinter" -3 Counted(1), Read(combine::combined::<INTERSECTION>), SCANS;
        "zdiff" -3 Counted(1), Read(combine::combined::<DIFFERENCE>), SCANS;
        "zintercard" -3 Counted(1), Read(combine::zintercard), SCANS;
        "zunionstore" -4 DestinationAndCounted, Write(combine::store_combined::<UNION>), SCANS;
        "zinterstore" -4 DestinationAndCounted, Write(combine::store_combined::<INTERSECTION>), SCANS;
        "zdiffstore" -4 DestinationAndCounted, Write(combine::store_combined::<DIFFERENCE>), SCANS;

        "xadd" -5 ONE, Write(entries::xadd);
        "xdel" -3 ONE, Write(entries::xdel), FREES;
        "xtrim" -4 ONE, Write(entries::xtrim), FREES, SCANS;
        "xsetid" -3 ONE, Write(entries::xsetid);
        "xlen" 2 ONE, Read(entries::xlen);
        "xrange" -4 ONE, Read(entries::xrange::<false>), SCANS;
        "xrevrange" -4 ONE, Read(entries::xrange::<true>), SCANS;
        "xread" -4 Keys::Streams, Read(read::xread), SCANS, BLOCKS;
        "xreadgroup" -7 Keys::Streams, Write(read::xreadgroup), BLOCKS;
        "xgroup" -2 SECOND, Write(groups::xgroup), CONTAINER, SCANS;
        "xack" -4 ONE, Write(pending::xack), FREES;
        "xpending" -3 ONE, Read(pending::xpending), SCANS;
        "xclaim" -6 ONE, Write(pending::xclaim);
        "xautoclaim" -6 ONE, Write(pending::xautoclaim);
        "xinfo" -2 SECOND, Read(info::xinfo), SCANS, CONTAINER;

        "eval" -3 Counted(2), Eval(Eval { by_digest: false, may_write: true });
        "evalsha" -3 Counted(2), Eval(Eval { by_digest: true, may_write: true });
        "eval_ro" -3 Counted(2), Eval(Eval { by_digest: false, may_write: false });
        "evalsha_ro" -3 Counted(2), Eval(Eval { by_digest: true, may_write: false });
        "script" -2 NONE, Control(Control::Script), CONTAINER;

        "subscribe" -2 NONE, Subscription(Subscription::Start(Topic::Channel));
        "psubscribe" -2 NONE, Subscription(Subscription::Start(Topic::Pattern));
        "ssubscribe" -2 ALL, Subscription(Subscription::Start(Topic::ShardChannel));
        "unsubscribe" -1 NONE, Subscription(Subscription::End(Topic::Channel));
        "punsubscribe" -1 NONE, Subscription(Subscription::End(Topic::Pattern));
        "sunsubscribe" -1 ALL, Subscription(Subscription::End(Topic::ShardChannel));
        "publish" 3 NONE, Local(Local::Publish(Topic::Channel));
        "spublish" 3 ONE, Local(Local::Publish(Topic::ShardChannel));
        "pubsub" -2 NONE, Local(Local::Pubsub), CONTAINER;
    }
};

/// The arity of each subcommand that names a key.
const KEYED_SUBCOMMANDS: [(&str, i32); 13] = [
    ("memory|usage", -3),
    ("object|encoding", 3),
    ("object|freq", 3),
    ("object|idletime", 3),
    ("object|refcount", 3),
    ("xgroup|create", -5),
    ("xgroup|createconsumer", 5),
    ("xgroup|delconsumer", 5),
    ("xgroup|destroy", 4),
    ("xgroup|setid", -5),
    ("xinfo|consumers", 4),
    ("xinfo|groups", 3),
    ("xinfo|stream", -3),
];

/// The subcommand that every command with subcommands has.
static HELP: Spec = Spec {
    name: "help",
    arity: 2,
    keys: NONE,
    action: Action::Local(Local::Help),
    level: Level::ONE,
    flags: 0,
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
            quoted += &format!("'{}' ", excerpt(arg, 128 - quoted.len()));
        }
        return Err(format!(
            "ERR unknown command '{}', with args beginning with: {quoted}",
            excerpt(name, 128)
        ));
    };
    if spec.has_subcommands() && args.len() == 2 && args[1].eq_ignore_ascii_case(b"help") {
        return Ok(&HELP);
    }
    let count = args.len() as i32;
    let check = |arity: i32, name: &str| {
        (count == arity || (arity < 0 && count >= -arity)).then_some(spec).ok_or_else(|| wrong_arity(name))
    };
    check(spec.arity, spec.name)?;
    if !spec.has_subcommands() || !spec.uses_keys() {
        return Ok(spec);
    }
    let name = format!("{}|{}", spec.name, word(&args[1]));
    match KEYED_SUBCOMMANDS.iter().find(|(known, _)| *known == name) {
        Some((_, arity)) => check(*arity, &name),
        None if name.ends_with("|help") => Err(wrong_arity(&name)),
        None => Err(unknown_subcommand(&spec.name.to_uppercase(), &args[1])),
    }
}

impl Spec {
    pub fn scans(&self) -> bool {
        self.flags & SCANS != 0
    }

    pub fn blocks(&self) -> bool {
        self.flags & BLOCKS != 0
    }

    /// The milliseconds that a call waits for, or zero for ever. `None` if it does not wait, or is malformed.
    pub fn wait_limit(&self, args: &[Bytes], now: impl Fn() -> u64) -> Option<u64> {
        match self.keys {
            _ if !self.blocks() => None,
            Keys::Streams => read::Read::parse(args, now()).ok()?.block,
            Counted(_) => timeout(&args[1], now()).ok(),
            _ => timeout(args.last()?, now()).ok(),
        }
    }

    /// The type of key that a blocking command waits for.
    pub fn awaited_type(&self) -> &'static str {
        match self.name.as_bytes() {
            [b'x', ..] => "stream",
            [b'b', b'z', ..] => "zset",
            _ => "list",
        }
    }

    pub fn has_subcommands(&self) -> bool {
        self.flags & CONTAINER != 0
    }

    /// Whether a call may make the data larger, so that a group with a nearly full disk refuses it. ONCE always stores
    /// a record.
    pub fn adds_data(&self) -> bool {
        matches!(self.action, Action::Write(_) | Action::Control(Control::Once)) && self.flags & FREES == 0
    }

    /// Whether it names keys of a shard, or may come to.
    pub fn uses_keys(&self) -> bool {
        matches!(self.action, Action::Read(_) | Action::Write(_) | Action::Eval(_))
    }

    /// Whether it is a write in any form of store. A script is not one, though its commands may be.
    pub fn writes(&self) -> bool {
        self.handler(true).is_some_and(|(_, writes)| writes)
    }

    /// What it does to one keyspace, and whether that is a write. The commands about all keys have that only in a
    /// standalone store.
    pub fn handler(&self, is_standalone: bool) -> Option<(Handler, bool)> {
        match self.action {
            Action::Read(handler) => Some((handler, false)),
            Action::Write(handler) => Some((handler, true)),
            Action::Local(Local::Select) if is_standalone => Some((keyspace::select, false)),
            Action::Group(command) if is_standalone => Some(match command {
                GroupCommand::DbSize => (keyspace::dbsize, false),
                GroupCommand::Keys | GroupCommand::Scan => (keyspace::scan, false),
                GroupCommand::RandomKey => (keyspace::randomkey, false),
                GroupCommand::Flush => (keyspace::flush, true),
            }),
            _ => None,
        }
    }
}
