//! Every command that the store knows.

use std::sync::LazyLock;

use ahash::HashMap;
use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    args::{excerpt, timeout, unknown_subcommand, word, wrong_arity},
    bitfield, bits, counters, dump, estimates, field_deadlines,
    flags::*,
    geo::{self, search},
    hashes,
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
    pub(super) flags: u32,
}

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
    pub by: Naming,
    pub may_write: bool,
}

/// What the first argument of a command that runs a script is.
#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Source,
    Digest,
    Function,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Channel,
    Pattern,
    ShardChannel,
    /// Every command that clients send.
    Monitor,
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
    Swap,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Control {
    Multi,
    Exec,
    Discard,
    Watch,
    Once,
    Script,
    Function,
    /// Sends an RDB file.
    Sync,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Local {
    Acl,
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
    Monitor,
    /// Every read is linearizable and goes to the leader, so `READONLY` changes nothing.
    NoEffect,
    Ping,
    Publish(Topic),
    Pubsub,
    Quit,
    Replconf,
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
        "get" 2 ONE, Read(strings::get), STRING, FAST;
        "set" -3 ONE, Write(strings::set), STRING;
        "append" 3 ONE, Write(strings::append), STRING, FAST;
        "setnx" 3 ONE, Write(strings::msetnx), STRING, FAST;
        "setex" 4 ONE, Write(strings::setex::<1000>), STRING;
        "psetex" 4 ONE, Write(strings::setex::<1>), STRING;
        "getset" 3 ONE, Write(strings::getset), STRING, FAST;
        "getdel" 2 ONE, Write(strings::getdel), FREES, STRING, FAST;
        "getex" -2 ONE, Write(strings::getex), STRING, FAST;
        "mget" -2 ALL, Read(strings::mget), STRING, FAST;
        "mset" -3 PAIRS, Write(strings::mset), STRING;
        "msetnx" -3 PAIRS, Write(strings::msetnx), STRING;
        "strlen" 2 ONE, Read(strings::strlen), STRING, FAST;
        "getrange" 4 ONE, Read(strings::getrange), STRING;
        "setrange" 4 ONE, Write(strings::setrange), STRING;
        "delifeq" 3 ONE, Write(strings::delifeq), FREES, STRING, FAST;

        "incr" 2 ONE, Write(counters::incr), STRING, FAST;
        "decr" 2 ONE, Write(counters::decr), STRING, FAST;
        "incrby" 3 ONE, Write(counters::incrby), STRING, FAST;
        "decrby" 3 ONE, Write(counters::decrby), STRING, FAST;
        "incrbyfloat" 3 ONE, Write(counters::incrbyfloat), STRING, FAST;

        "del" -2 ALL, Write(keys::del), FREES, KEYSPACE;
        "unlink" -2 ALL, Write(keys::del), FREES, KEYSPACE, FAST;
        "exists" -2 ALL, Read(keys::exists), KEYSPACE, FAST;
        "type" 2 ONE, Read(keys::type_of), KEYSPACE, FAST;
        "rename" 3 TWO, Write(keys::rename::<true>), KEYSPACE;
        "renamenx" 3 TWO, Write(keys::rename::<false>), KEYSPACE, FAST;
        "expire" -3 ONE, Write(keys::expire::<1000, true>), FREES, KEYSPACE, FAST;
        "pexpire" -3 ONE, Write(keys::expire::<1, true>), FREES, KEYSPACE, FAST;
        "expireat" -3 ONE, Write(keys::expire::<1000, false>), FREES, KEYSPACE, FAST;
        "pexpireat" -3 ONE, Write(keys::expire::<1, false>), FREES, KEYSPACE, FAST;
        "ttl" 2 ONE, Read(keys::ttl::<1000, true>), KEYSPACE, FAST;
        "pttl" 2 ONE, Read(keys::ttl::<1, true>), KEYSPACE, FAST;
        "expiretime" 2 ONE, Read(keys::ttl::<1000, false>), KEYSPACE, FAST;
        "pexpiretime" 2 ONE, Read(keys::ttl::<1, false>), KEYSPACE, FAST;
        "persist" 2 ONE, Write(keys::persist), KEYSPACE, FAST;
        "scan" -2 NONE, Group(GroupCommand::Scan), KEYSPACE;
        "keys" 2 NONE, Group(GroupCommand::Keys), KEYSPACE, DANGEROUS;
        "dbsize" 1 NONE, Group(GroupCommand::DbSize), KEYSPACE, FAST;
        "flushall" -1 NONE, Group(GroupCommand::Flush), KEYSPACE, DANGEROUS;
        "flushdb" -1 NONE, Group(GroupCommand::Flush), KEYSPACE, DANGEROUS;

        "hset" -4 ONE, Write(hashes::hset), HASH, FAST;
        "hmset" -4 ONE, Write(hashes::hmset), HASH, FAST;
        "hsetnx" 4 ONE, Write(hashes::hsetnx), HASH, FAST;
        "hget" 3 ONE, Read(hashes::hget), HASH, FAST;
        "hmget" -3 ONE, Read(hashes::hmget), HASH, FAST;
        "hdel" -3 ONE, Write(hashes::hdel), FREES, HASH, FAST;
        "hgetall" 2 ONE, Read(hashes::hgetall), SCANS, HASH;
        "hkeys" 2 ONE, Read(hashes::hkeys), SCANS, HASH;
        "hvals" 2 ONE, Read(hashes::hvals), SCANS, HASH;
        "hlen" 2 ONE, Read(hashes::hlen), HASH, FAST;
        "hexists" 3 ONE, Read(hashes::hexists), HASH, FAST;
        "hstrlen" 3 ONE, Read(hashes::hstrlen), HASH, FAST;
        "hincrby" 4 ONE, Write(counters::hincrby), HASH, FAST;
        "hincrbyfloat" 4 ONE, Write(counters::hincrbyfloat), HASH, FAST;
        "hscan" -3 ONE, Read(hashes::hscan), SCANS, HASH;

        "multi" 1 NONE, Control(Control::Multi), TRANSACTION, FAST;
        "exec" 1 NONE, Control(Control::Exec), TRANSACTION;
        "discard" 1 NONE, Control(Control::Discard), TRANSACTION, FAST;
        "watch" -2 ALL, Control(Control::Watch), TRANSACTION, FAST;
        "unwatch" 1 NONE, Local(Local::Unwatch), TRANSACTION, FAST;
        "once" -5 Fixed(4, 4, 1), Control(Control::Once);

        "hello" -1 NONE, Local(Local::Hello), CONNECTION, FAST;
        "auth" -2 NONE, Local(Local::Auth), CONNECTION, FAST;
        "ping" -1 NONE, Local(Local::Ping), CONNECTION, FAST;
        "echo" 2 NONE, Local(Local::Echo), CONNECTION, FAST;
        "quit" -1 NONE, Local(Local::Quit), CONNECTION, FAST;
        "reset" 1 NONE, Local(Local::Reset), CONNECTION, FAST;
        "select" 2 NONE, Local(Local::Select), CONNECTION, FAST;
        "time" 1 NONE, Local(Local::Time), FAST;
        "client" -2 NONE, Local(Local::Client), CONTAINER, CONNECTION;
        "command" -1 NONE, Local(Local::Command), CONTAINER, CONNECTION;
        "info" -1 NONE, Local(Local::Info), DANGEROUS;
        "config" -2 NONE, Local(Local::Config), CONTAINER, ADMIN, DANGEROUS;
        "readonly" 1 NONE, Local(Local::NoEffect), CONNECTION, FAST;
        "readwrite" 1 NONE, Local(Local::NoEffect), CONNECTION, FAST;
        "role" 1 NONE, Local(Local::Role), ADMIN, DANGEROUS, FAST;
        "slowlog" -2 NONE, Local(Local::Slowlog), CONTAINER, ADMIN, DANGEROUS;
        "latency" -2 NONE, Local(Local::Latency), CONTAINER, ADMIN, DANGEROUS;
        "wait" 3 NONE, Local(Local::Wait), CONNECTION;
        "waitaof" 4 NONE, Local(Local::WaitAof), CONNECTION;
        "cluster" -2 NONE, Local(Local::Cluster), CONTAINER;
    }
    Level::TWO {
        "getbit" 3 ONE, Read(bits::getbit), BITMAP, FAST;
        "setbit" 4 ONE, Write(bits::setbit), BITMAP;
        "bitcount" -2 ONE, Read(bits::bitcount), SCANS, BITMAP;
        "bitpos" -3 ONE, Read(bits::bitpos), SCANS, BITMAP;
        "bitop" -4 Fixed(2, -1, 1), Write(bits::bitop), SCANS, BITMAP;
        "bitfield" -2 ONE, Write(bitfield::bitfield::<true>), BITMAP;
        "bitfield_ro" -2 ONE, Read(bitfield::bitfield::<false>), BITMAP, FAST;

        "substr" 4 ONE, Read(strings::getrange), STRING;
        "lcs" -3 TWO, Read(lcs::lcs), SCANS, STRING;
        "hrandfield" -2 ONE, Read(hashes::hrandfield), SCANS, HASH;
        "hgetdel" -5 ONE, Write(hashes::hgetdel), FREES, HASH, FAST;
        "touch" -2 ALL, Read(keys::exists), KEYSPACE, FAST;
        "copy" -3 TWO, Write(keys::copy), SCANS, KEYSPACE;
        "move" 3 ONE, Write(keys::move_key), KEYSPACE, FAST;
        "object" -2 SECOND, Read(keys::object), CONTAINER, KEYSPACE;
        "memory" -2 SECOND, Read(keys::memory), CONTAINER;
        "randomkey" 1 NONE, Group(GroupCommand::RandomKey), KEYSPACE;
        "sort" -2 Keys::Sort, Write(sort::sort::<true>), SCANS, LIST, SET, SORTED_SET, DANGEROUS;
        "sort_ro" -2 ONE, Read(sort::sort::<false>), SCANS, LIST, SET, SORTED_SET, DANGEROUS;

        "lpush" -3 ONE, Write(lists::push::<LEFT, true>), LIST, FAST;
        "rpush" -3 ONE, Write(lists::push::<RIGHT, true>), LIST, FAST;
        "lpushx" -3 ONE, Write(lists::push::<LEFT, false>), LIST, FAST;
        "rpushx" -3 ONE, Write(lists::push::<RIGHT, false>), LIST, FAST;
        "lpop" -2 ONE, Write(lists::pop::<LEFT>), FREES, LIST, FAST;
        "rpop" -2 ONE, Write(lists::pop::<RIGHT>), FREES, LIST, FAST;
        "blpop" -3 ALL_BUT_LAST, Write(lists::bpop::<LEFT>), FREES, BLOCKS, LIST;
        "brpop" -3 ALL_BUT_LAST, Write(lists::bpop::<RIGHT>), FREES, BLOCKS, LIST;
        "lmpop" -4 Counted(1), Write(lists::lmpop::<false>), FREES, LIST;
        "blmpop" -5 Counted(2), Write(lists::lmpop::<true>), FREES, BLOCKS, LIST;
        "lmove" 5 TWO, Write(lists::lmove), LIST;
        "blmove" 6 TWO, Write(lists::lmove), BLOCKS, LIST;
        "rpoplpush" 3 TWO, Write(lists::lmove), LIST;
        "brpoplpush" 4 TWO, Write(lists::lmove), BLOCKS, LIST;
        "llen" 2 ONE, Read(lists::llen), LIST, FAST;
        "lrange" 4 ONE, Read(lists::lrange), SCANS, LIST;
        "lindex" 3 ONE, Read(lists::lindex), LIST;
        "lpos" -3 ONE, Read(lists::lpos), SCANS, LIST;
        "lset" 4 ONE, Write(lists::lset), LIST;
        "linsert" 5 ONE, Write(lists::linsert), SCANS, LIST;
        "lrem" 4 ONE, Write(lists::lrem), FREES, SCANS, LIST;
        "ltrim" 4 ONE, Write(lists::ltrim), FREES, SCANS, LIST;

        "sadd" -3 ONE, Write(sets::sadd), SET, FAST;
        "srem" -3 ONE, Write(sets::srem), FREES, SET, FAST;
        "smove" 4 TWO, Write(sets::smove), SET, FAST;
        "spop" -2 ONE, Write(sets::spop), FREES, SET, FAST;
        "scard" 2 ONE, Read(sets::scard), SET, FAST;
        "sismember" 3 ONE, Read(sets::sismember), SET, FAST;
        "smismember" -3 ONE, Read(sets::smismember), SET, FAST;
        "smembers" 2 ONE, Read(sets::smembers), SCANS, SET;
        "srandmember" -2 ONE, Read(sets::srandmember), SCANS, SET;
        "sscan" -3 ONE, Read(sets::sscan), SCANS, SET;
        "sunion" -2 ALL, Read(sets::combined::<UNION>), SCANS, SET;
        "sinter" -2 ALL, Read(sets::combined::<INTERSECTION>), SCANS, SET;
        "sdiff" -2 ALL, Read(sets::combined::<DIFFERENCE>), SCANS, SET;
        "sintercard" -3 Counted(1), Read(sets::sintercard), SCANS, SET;
        "sunionstore" -3 ALL, Write(sets::store_combined::<UNION>), SCANS, SET;
        "sinterstore" -3 ALL, Write(sets::store_combined::<INTERSECTION>), SCANS, SET;
        "sdiffstore" -3 ALL, Write(sets::store_combined::<DIFFERENCE>), SCANS, SET;

        "zadd" -4 ONE, Write(members::zadd::<false>), SORTED_SET, FAST;
        "zincrby" 4 ONE, Write(members::zadd::<true>), SORTED_SET, FAST;
        "zrem" -3 ONE, Write(members::zrem), FREES, SORTED_SET, FAST;
        "zcard" 2 ONE, Read(members::zcard), SORTED_SET, FAST;
        "zscore" 3 ONE, Read(members::zscore), SORTED_SET, FAST;
        "zmscore" -3 ONE, Read(members::zmscore), SORTED_SET, FAST;
        "zrank" -3 ONE, Read(members::zrank::<MIN>), SORTED_SET, FAST;
        "zrevrank" -3 ONE, Read(members::zrank::<MAX>), SORTED_SET, FAST;
        "zpopmin" -2 ONE, Write(members::zpop::<MIN>), FREES, SORTED_SET, FAST;
        "zpopmax" -2 ONE, Write(members::zpop::<MAX>), FREES, SORTED_SET, FAST;
        "bzpopmin" -3 ALL_BUT_LAST, Write(members::bzpop::<MIN>), FREES, BLOCKS, SORTED_SET, FAST;
        "bzpopmax" -3 ALL_BUT_LAST, Write(members::bzpop::<MAX>), FREES, BLOCKS, SORTED_SET, FAST;
        "zmpop" -4 Counted(1), Write(members::zmpop::<false>), FREES, SORTED_SET;
        "bzmpop" -5 Counted(2), Write(members::zmpop::<true>), FREES, BLOCKS, SORTED_SET;
        "zrandmember" -2 ONE, Read(members::zrandmember), SCANS, SORTED_SET;
        "zscan" -3 ONE, Read(members::zscan), SCANS, SORTED_SET;
        "zrange" -4 ONE, Read(ranges::zrange), SCANS, SORTED_SET;
        "zrevrange" -4 ONE, Read(ranges::fixed::<BY_RANK, true>), SCANS, SORTED_SET;
        "zrangebyscore" -4 ONE, Read(ranges::fixed::<BY_SCORE, false>), SCANS, SORTED_SET;
        "zrevrangebyscore" -4 ONE, Read(ranges::fixed::<BY_SCORE, true>), SCANS, SORTED_SET;
        "zrangebylex" -4 ONE, Read(ranges::fixed::<BY_LEX, false>), SCANS, SORTED_SET;
        "zrevrangebylex" -4 ONE, Read(ranges::fixed::<BY_LEX, true>), SCANS, SORTED_SET;
        "zrangestore" -5 TWO, Write(ranges::zrangestore), SCANS, SORTED_SET;
        "zcount" 4 ONE, Read(ranges::count::<BY_SCORE>), SORTED_SET, FAST;
        "zlexcount" 4 ONE, Read(ranges::count::<BY_LEX>), SORTED_SET, FAST;
        "zremrangebyrank" 4 ONE, Write(ranges::remove::<BY_RANK>), FREES, SCANS, SORTED_SET;
        "zremrangebyscore" 4 ONE, Write(ranges::remove::<BY_SCORE>), FREES, SCANS, SORTED_SET;
        "zremrangebylex" 4 ONE, Write(ranges::remove::<BY_LEX>), FREES, SCANS, SORTED_SET;
        "zunion" -3 Counted(1), Read(combine::combined::<UNION>), SCANS, SORTED_SET;
        "zinter" -3 Counted(1), Read(combine::combined::<INTERSECTION>), SCANS, SORTED_SET;
        "zdiff" -3 Counted(1), Read(combine::combined::<DIFFERENCE>), SCANS, SORTED_SET;
        "zintercard" -3 Counted(1), Read(combine::zintercard), SCANS, SORTED_SET;
        "zunionstore" -4 DestinationAndCounted, Write(combine::store_combined::<UNION>), SCANS, SORTED_SET;
        "zinterstore" -4 DestinationAndCounted, Write(combine::store_combined::<INTERSECTION>), SCANS, SORTED_SET;
        "zdiffstore" -4 DestinationAndCounted, Write(combine::store_combined::<DIFFERENCE>), SCANS, SORTED_SET;

        "xadd" -5 ONE, Write(entries::xadd), STREAM, FAST;
        "xdel" -3 ONE, Write(entries::xdel), FREES, STREAM, FAST;
        "xtrim" -4 ONE, Write(entries::xtrim), FREES, SCANS, STREAM;
        "xsetid" -3 ONE, Write(entries::xsetid), STREAM, FAST;
        "xlen" 2 ONE, Read(entries::xlen), STREAM, FAST;
        "xrange" -4 ONE, Read(entries::xrange::<false>), SCANS, STREAM;
        "xrevrange" -4 ONE, Read(entries::xrange::<true>), SCANS, STREAM;
        "xread" -4 Keys::Streams, Read(read::xread), SCANS, BLOCKS, STREAM;
        "xreadgroup" -7 Keys::Streams, Write(read::xreadgroup), BLOCKS, STREAM;
        "xgroup" -2 SECOND, Write(groups::xgroup), CONTAINER, SCANS, STREAM;
        "xack" -4 ONE, Write(pending::xack), FREES, STREAM, FAST;
        "xpending" -3 ONE, Read(pending::xpending), SCANS, STREAM;
        "xclaim" -6 ONE, Write(pending::xclaim), STREAM, FAST;
        "xautoclaim" -6 ONE, Write(pending::xautoclaim), STREAM, FAST;
        "xinfo" -2 SECOND, Read(info::xinfo), SCANS, CONTAINER, STREAM;

        "eval" -3 Counted(2), Eval(Eval { by: Naming::Source, may_write: true }), SCRIPTING;
        "evalsha" -3 Counted(2), Eval(Eval { by: Naming::Digest, may_write: true }), SCRIPTING;
        "eval_ro" -3 Counted(2), Eval(Eval { by: Naming::Source, may_write: false }), SCRIPTING;
        "evalsha_ro" -3 Counted(2), Eval(Eval { by: Naming::Digest, may_write: false }), SCRIPTING;
        "script" -2 NONE, Control(Control::Script), CONTAINER, SCRIPTING;

        "subscribe" -2 NONE, Subscription(Subscription::Start(Topic::Channel)), PUBSUB;
        "psubscribe" -2 NONE, Subscription(Subscription::Start(Topic::Pattern)), PUBSUB;
        "ssubscribe" -2 ALL, Subscription(Subscription::Start(Topic::ShardChannel)), PUBSUB;
        "unsubscribe" -1 NONE, Subscription(Subscription::End(Topic::Channel)), PUBSUB;
        "punsubscribe" -1 NONE, Subscription(Subscription::End(Topic::Pattern)), PUBSUB;
        "sunsubscribe" -1 ALL, Subscription(Subscription::End(Topic::ShardChannel)), PUBSUB;
        "publish" 3 NONE, Local(Local::Publish(Topic::Channel)), PUBSUB, FAST;
        "spublish" 3 ONE, Local(Local::Publish(Topic::ShardChannel)), PUBSUB, FAST;
        "pubsub" -2 NONE, Local(Local::Pubsub), CONTAINER, PUBSUB;
    }
    Level::THREE {
        "msetex" -4 Keys::CountedPairs, Write(strings::msetex), STRING;
        "dump" 2 ONE, Read(dump::dump), SCANS, KEYSPACE;
        "restore" -4 ONE, Write(dump::restore), KEYSPACE, DANGEROUS;
        "swapdb" 3 NONE, Group(GroupCommand::Swap), KEYSPACE, DANGEROUS, FAST;

        "hsetex" -6 ONE, Write(field_deadlines::hsetex), HASH, FAST;
        "hgetex" -5 ONE, Write(field_deadlines::hgetex), HASH, FAST;
        "hexpire" -6 ONE, Write(field_deadlines::hexpire::<1000, true>), FREES, HASH, FAST;
        "hpexpire" -6 ONE, Write(field_deadlines::hexpire::<1, true>), FREES, HASH, FAST;
        "hexpireat" -6 ONE, Write(field_deadlines::hexpire::<1000, false>), FREES, HASH, FAST;
        "hpexpireat" -6 ONE, Write(field_deadlines::hexpire::<1, false>), FREES, HASH, FAST;
        "httl" -5 ONE, Read(field_deadlines::httl::<1000, true>), HASH, FAST;
        "hpttl" -5 ONE, Read(field_deadlines::httl::<1, true>), HASH, FAST;
        "hexpiretime" -5 ONE, Read(field_deadlines::httl::<1000, false>), HASH, FAST;
        "hpexpiretime" -5 ONE, Read(field_deadlines::httl::<1, false>), HASH, FAST;
        "hpersist" -5 ONE, Write(field_deadlines::hpersist), HASH, FAST;

        "pfadd" -2 ONE, Write(estimates::pfadd), HYPERLOGLOG, FAST;
        "pfcount" -2 ALL, Read(estimates::pfcount), SCANS, HYPERLOGLOG;
        "pfmerge" -2 ALL, Write(estimates::pfmerge), HYPERLOGLOG;

        "geoadd" -5 ONE, Write(geo::geoadd), GEO;
        "geopos" -2 ONE, Read(geo::geopos), GEO;
        "geohash" -2 ONE, Read(geo::geohash), GEO;
        "geodist" -4 ONE, Read(geo::geodist), GEO;
        "geosearch" -7 ONE, Read(search::geosearch::<false>), SCANS, GEO;
        "geosearchstore" -8 TWO, Write(search::geosearch::<true>), SCANS, GEO;
        "georadius" -6 Keys::Radius(6), Write(search::georadius::<false, true>), SCANS, GEO;
        "georadius_ro" -6 ONE, Read(search::georadius::<false, false>), SCANS, GEO;
        "georadiusbymember" -5 Keys::Radius(5), Write(search::georadius::<true, true>), SCANS, GEO;
        "georadiusbymember_ro" -5 ONE, Read(search::georadius::<true, false>), SCANS, GEO;

        "fcall" -3 Counted(2), Eval(Eval { by: Naming::Function, may_write: true }), SCRIPTING;
        "fcall_ro" -3 Counted(2), Eval(Eval { by: Naming::Function, may_write: false }), SCRIPTING;
        "function" -2 NONE, Control(Control::Function), CONTAINER, SCRIPTING;

        "acl" -2 NONE, Local(Local::Acl), CONTAINER;
        "monitor" 1 NONE, Local(Local::Monitor), ADMIN, DANGEROUS;
        "replconf" -1 NONE, Local(Local::Replconf), ADMIN, DANGEROUS;
        "sync" 1 NONE, Control(Control::Sync), ADMIN, DANGEROUS;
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
    flags: CONNECTION,
};

/// The command of that name, in any letter case.
pub fn find(name: &[u8]) -> Option<&'static Spec> {
    static BY_NAME: LazyLock<HashMap<&[u8], &Spec>> =
        LazyLock::new(|| COMMANDS.iter().map(|spec| (spec.name.as_bytes(), spec)).collect());
    let mut buffer = [0; 24];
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
    /// `first` is the command's first argument, in lower case.
    pub fn is_in_category(&self, first: &str, category: &str) -> bool {
        let derived = match (self.action, self.name, first) {
            (Action::Write(_) | Action::Group(GroupCommand::Flush | GroupCommand::Swap), ..) => WRITE,
            (Action::Read(_) | Action::Group(_), ..) => READ,
            (_, "function", "load" | "delete" | "flush" | "restore") => WRITE,
            (_, "client", "kill" | "list" | "unblock" | "no-evict" | "import-source") => ADMIN | DANGEROUS,
            (_, "acl", other) if !["whoami", "cat"].contains(&other) => ADMIN | DANGEROUS,
            _ => 0,
        };
        let flags = self.flags | derived | if self.flags & FAST == 0 { SLOW } else { 0 };
        CATEGORIES.iter().any(|&(name, flag)| name == category && flags & flag != 0)
    }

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

    /// The same, or a script that is allowed to write.
    pub fn may_write(&self) -> bool {
        matches!(self.action, Action::Eval(eval) if eval.may_write) || self.writes()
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
                GroupCommand::Swap => (keyspace::swapdb, true),
            }),
            _ => None,
        }
    }
}
