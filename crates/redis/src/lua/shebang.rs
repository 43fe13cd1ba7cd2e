//! A script's optional first line, such as `#!lua flags=no-writes`.

/// The last three change nothing here: every read is from the leader, and a script's keys are always in one shard.
pub(super) const FLAGS: [&str; 5] =
    ["no-writes", "no-cluster", "allow-oom", "allow-stale", "allow-cross-slot-keys"];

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
        let mut flags = Vec::new();
        for option in words {
            let list = option
                .strip_prefix("flags=")
                .ok_or_else(|| format!("ERR Unknown lua shebang option: {option}"))?;
            flags.extend(list.split(',').filter(|flag| !flag.is_empty()).map(str::to_owned));
        }
        match flags.iter().find(|flag| !FLAGS.contains(&flag.as_str())) {
            Some(flag) => Err(format!("ERR Unexpected flag in script shebang: {flag}")),
            None => Ok((Self::declared(&flags), code)),
        }
    }

    pub fn declared(flags: &[String]) -> Self {
        let has = |name| flags.iter().any(|flag| flag == name);
        Self { is_declared: true, no_writes: has("no-writes"), no_cluster: has("no-cluster") }
    }
}
