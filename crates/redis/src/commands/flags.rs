//! What the table says of a command beside its arguments: how it behaves, and the ACL categories that it is in.

/// Its cost can grow with the size of its key.
pub const SCANS: u32 = 1;
/// It never makes the data larger.
pub const FREES: u32 = 1 << 1;
/// Outside a transaction or a script, it waits until it has something to give.
pub const BLOCKS: u32 = 1 << 2;
/// Its first argument is a subcommand.
pub const CONTAINER: u32 = 1 << 3;

macro_rules! categories {
    ($($flag:ident $bit:literal $name:literal,)*) => {
        $(pub const $flag: u32 = 1 << $bit;)*
        pub const CATEGORIES: &[(&str, u32)] = &[$(($name, $flag),)* ("blocking", BLOCKS)];
    };
}

categories! {
    KEYSPACE 4 "keyspace", STRING 5 "string", BITMAP 6 "bitmap", HASH 7 "hash", LIST 8 "list", SET 9 "set",
    SORTED_SET 10 "sortedset", STREAM 11 "stream", HYPERLOGLOG 12 "hyperloglog", GEO 13 "geo", PUBSUB 14 "pubsub",
    CONNECTION 15 "connection", TRANSACTION 16 "transaction", SCRIPTING 17 "scripting", ADMIN 18 "admin",
    DANGEROUS 19 "dangerous", FAST 20 "fast",
    // These three follow from the rest of a command's line.
    SLOW 21 "slow", READ 22 "read", WRITE 23 "write",
}
