//! A script's optional first line, such as `#!lua flags=no-writes`.

/// Flags that change nothing here: every read is from the leader, and a script's keys are always in one shard.
const IGNORED_FLAGS: [&str; 4] = ["allow-oom", "allow-stale", "allow-cross-slot-keys", ""];

#[derive(Default, Clone, Copy)]
pub struct Flags {
    pub is_declared: bool,
    pub no_writes: bool,
    pub no_cluster: bool,
}

impl Flags {
    /// Also gives the code. It keeps the first line's end, so that lines keep their numbers.
    pub fn of(source: &[u8]) -> Result<(Self, &[u8]), String> {
        let Some(rest) = source.strip_prefix(b"#!") else { return Ok((Self::default(), source)) };
        let (line, code) = rest.split_at(memchr::memchr(b'\n', rest).ok_or("ERR Invalid script shebang")?);
        let line = String::from_utf8_lossy(line);
        let mut words = line.split_ascii_whitespace();
        let engine = words.next().unwrap_or_default();
        if !engine.eq_ignore_ascii_case("lua") {
            return Err(format!("ERR Could not find scripting engine '{engine}'"));
        }
        let mut flags = Self { is_declared: true, ..Self::default() };
        for option in words {
            let list = option
                .strip_prefix("flags=")
                .ok_or_else(|| format!("ERR Unknown lua shebang option: {option}"))?;
            for flag in list.split(',').filter(|flag| !IGNORED_FLAGS.contains(flag)) {
                match flag {
                    "no-writes" => flags.no_writes = true,
                    "no-cluster" => flags.no_cluster = true,
                    _ => return Err(format!("ERR Unexpected flag in script shebang: {flag}")),
                }
            }
        }
        Ok((flags, code))
    }
}
