//! Users, and what each may do, in the syntax of Redis's ACL files.

use std::collections::BTreeMap;

use bytes::Bytes;
use ring::digest::{SHA256, digest};

use crate::commands::{
    args::{excerpt, word},
    flags::CATEGORIES,
    glob,
    table::{self, Action, Control, Local, Spec, Subscription, Topic},
};

/// By name.
pub type Users = BTreeMap<String, std::sync::Arc<User>>;

/// They tell nothing of what a key held, so `%W~` is enough for them.
const BLIND_WRITES: &str = "append del expire expireat geoadd hdel hmset hset hsetex lpush mset persist pexpire pexpireat \
    pfadd psetex restore rpush sadd set setex srem unlink xadd zrem";

#[derive(Debug, Default, Clone, PartialEq)]
pub struct User {
    pub name: String,
    pub is_on: bool,
    /// Any password will do.
    pub is_open: bool,
    /// Their SHA-256 digests, in hexadecimal.
    passwords: Vec<String>,
    /// Each pattern, and whether it may be read and written.
    keys: Vec<(String, bool, bool)>,
    channels: Vec<String>,
    /// Whether each allows or forbids, and its `@category`, `command` or `command|subcommand`. The last that fits counts.
    commands: Vec<(bool, String)>,
}

fn hash(password: &[u8]) -> String {
    digest(&SHA256, password).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Reads a file with a line such as `user app on >secret ~app:* +@all -@dangerous` for each user.
pub fn parse_file(text: &str) -> Result<Users, String> {
    let mut users = Users::new();
    for (number, line) in
        (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']))
    {
        let user = match line.trim().split_once(char::is_whitespace) {
            _ if line.trim().is_empty() || line.trim().starts_with('#') => continue,
            Some((first, rest)) if first.eq_ignore_ascii_case("user") => User::parse(rest),
            _ => Err("it should be `user NAME RULE…`".to_owned()),
        };
        let user = user.map_err(|why| format!("line {number}: {why}"))?;
        if let Some(twice) = users.insert(user.name.clone(), user.into()) {
            return Err(format!("line {number}: user {:?} is there twice", twice.name));
        }
    }
    Ok(users)
}

impl User {
    /// From its name and its rules.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let mut user = Self { name: words.next().unwrap_or_default().to_owned(), ..Self::default() };
        // A rule is named by its place, because it may be a mistyped password.
        for (place, rule) in (1..).zip(words) {
            user.apply(rule).map_err(|why| format!("rule {place} of user {:?} {why}", user.name))?;
        }
        Ok(user)
    }

    fn apply(&mut self, rule: &str) -> Result<(), String> {
        let lower = rule.to_ascii_lowercase();
        let (sign, rest) = rule.split_at(rule.ceil_char_boundary(1));
        match (lower.as_str(), sign) {
            ("on" | "off", _) => self.is_on = lower == "on",
            ("nopass" | "resetpass", _) => (self.is_open, self.passwords) = (lower == "nopass", Vec::new()),
            ("allkeys", _) => self.apply("~*")?,
            ("allchannels", _) => self.apply("&*")?,
            ("allcommands", _) => self.apply("+@all")?,
            ("nocommands", _) => self.apply("-@all")?,
            ("resetkeys", _) => self.keys.clear(),
            ("resetchannels", _) => self.channels.clear(),
            ("reset", _) => *self = Self { name: self.name.clone(), ..Self::default() },
            // Payloads are always checked, and no user is kept to some databases.
            ("sanitize-payload" | "skip-sanitize-payload" | "alldbs", _) => {}
            (_, "#" | "!") if rest.len() != 64 || !rest.bytes().all(|it| it.is_ascii_hexdigit()) => {
                return Err(
                    "should have a SHA-256 digest, in 64 hexadecimal digits. A comment needs its own line"
                        .into(),
                );
            }
            (_, ">" | "<" | "#" | "!") => {
                let hash = if "<>".contains(sign) { hash(rest.as_bytes()) } else { lower[1..].to_owned() };
                self.passwords.retain(|it| *it != hash);
                self.passwords.extend(">#".contains(sign).then_some(hash));
                self.is_open &= self.passwords.is_empty();
            }
            (_, "~") => self.keys.push((rest.to_owned(), true, true)),
            (_, "%") => {
                match rest.split_once('~').map(|(access, pattern)| (access.to_ascii_lowercase(), pattern)) {
                    Some((access, pattern)) if ["r", "w", "rw", "wr"].contains(&&*access) => {
                        self.keys.push((pattern.to_owned(), access.contains('r'), access.contains('w')));
                    }
                    _ => return Err("should start with %R~, %W~ or %RW~".into()),
                }
            }
            (_, "&") => self.channels.push(rest.to_owned()),
            (_, "+" | "-") => {
                let name = lower[1..].split('|').next().unwrap_or_default();
                let is_known = match name.strip_prefix('@') {
                    Some(category) => category == "all" || CATEGORIES.iter().any(|(it, _)| *it == category),
                    None => table::find(name.as_bytes()).is_some(),
                };
                if !is_known {
                    return Err(format!(
                        "names {name:?}, which is not a command or a category of this store. Remove it"
                    ));
                }
                self.commands.push((sign == "+", lower[1..].to_owned()));
            }
            (_, "(") => return Err("starts a selector, which is not supported. Make a second user".into()),
            _ => {
                return Err(
                    "is unknown. A password is written >PASSWORD, and a pattern of keys ~PATTERN".into()
                );
            }
        }
        Ok(())
    }

    pub fn takes(&self, password: &[u8]) -> bool {
        self.passwords.contains(&hash(password))
    }

    /// What it may do, as [`Self::parse`] takes it. It has no password.
    pub fn permissions(&self) -> String {
        let keys = self.keys.iter().map(|(pattern, reads, writes)| match (reads, writes) {
            (true, true) => format!("~{pattern}"),
            _ => format!("%{}~{pattern}", if *reads { 'R' } else { 'W' }),
        });
        let channels = self.channels.iter().map(|pattern| format!("&{pattern}"));
        let commands =
            self.commands.iter().map(|(allows, name)| format!("{}{name}", if *allows { '+' } else { '-' }));
        let start = [self.name.clone(), if self.is_on { "on" } else { "off" }.to_owned()];
        start.into_iter().chain(keys).chain(channels).chain(commands).collect::<Vec<_>>().join(" ")
    }

    /// Gives the error for a command that it may not send. `args` must be a well-formed call of `spec`.
    pub fn check(&self, spec: &Spec, args: &[Bytes]) -> Result<(), String> {
        match spec.action {
            Action::Local(Local::Auth | Local::Hello | Local::Quit | Local::Reset) => return Ok(()),
            Action::Control(Control::Once) => {
                return match table::resolve(&args[3..])? {
                    inner if inner.uses_keys() => self.check(inner, &args[3..]),
                    _ => Err("ERR ONCE takes a command that reads or writes keys".to_owned()),
                };
            }
            _ => self.check_command(spec, args)?,
        }
        let (channels, is_pattern) = match spec.action {
            Action::Subscription(Subscription::Start(topic)) => (&args[1..], topic == Topic::Pattern),
            Action::Local(Local::Publish(_)) => (&args[1..2], false),
            Action::Subscription(_) => return Ok(()),
            _ => return self.check_keys(spec, args),
        };
        let allows = |name: &Bytes| {
            let fits = |it: &String| {
                it == "*" || if is_pattern { *name == *it } else { glob::matches(it.as_bytes(), name) }
            };
            self.channels.iter().any(fits)
        };
        channels
            .iter()
            .all(allows)
            .then_some(())
            .ok_or_else(|| "NOPERM No permissions to access a channel".into())
    }

    fn check_command(&self, spec: &Spec, args: &[Bytes]) -> Result<(), String> {
        let first = args.get(1).map(|it| word(it)).unwrap_or_default();
        let fits = |(_, rule): &&(bool, String)| match rule.strip_prefix('@') {
            Some(category) => category == "all" || spec.is_in_category(&first, category),
            None => rule == spec.name || rule.split_once('|') == Some((spec.name, &first)),
        };
        if self.commands.iter().rfind(fits).is_some_and(|(allows, _)| *allows) {
            return Ok(());
        }
        let subcommand = args
            .get(1)
            .filter(|_| spec.has_subcommands())
            .map(|it| format!("|{}", excerpt(it, 32).to_lowercase()));
        Err(format!(
            "NOPERM User {} has no permissions to run the '{}{}' command",
            self.name,
            spec.name,
            subcommand.unwrap_or_default()
        ))
    }

    pub fn may_read_all_under(&self, prefix: &[u8]) -> bool {
        // A pattern that ends with a star, and that the prefix fits, is fitted by all that starts with it.
        let is_open_ended = |pattern: &str| pattern.ends_with('*') && !pattern.ends_with("\\*");
        let fits = |pattern: &str| pattern == "*" || glob::matches(pattern.as_bytes(), prefix);
        self.keys.iter().any(|(pattern, reads, _)| *reads && is_open_ended(pattern) && fits(pattern))
    }

    fn check_keys(&self, spec: &Spec, args: &[Bytes]) -> Result<(), String> {
        let options = args.iter().skip(if spec.name == "set" { 3 } else { 2 });
        let has = |option: &str| options.clone().any(|arg| arg.eq_ignore_ascii_case(option.as_bytes()));
        let writes = spec.may_write();
        let tells_old_value = spec.name == "set" && (has("get") || has("ifeq"));
        let is_blind = BLIND_WRITES.split(' ').any(|name| name == spec.name) && !tells_old_value;
        let allows = |key: &Bytes| {
            let enough = self.keys.iter().filter(|it| (it.1 || is_blind) && (it.2 || !writes));
            enough.into_iter().any(|(pattern, ..)| pattern == "*" || glob::matches(pattern.as_bytes(), key))
        };
        // These reach keys that they do not name.
        let reaches_others = spec.name.starts_with("sort") && (has("by") || has("get"));

        if spec.keys.of(args).all(allows) && (!reaches_others || self.may_read_all_under(b"")) {
            return Ok(());
        }
        Err("NOPERM No permissions to access a key".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rules: &str, command: &'static str) -> bool {
        let args: Vec<_> = command.split(' ').map(Bytes::from).collect();
        let user = User::parse(&format!("u {rules}")).unwrap();
        assert_eq!(User::parse(&user.permissions()).as_ref(), Ok(&user));
        user.check(table::resolve(&args).unwrap(), &args).is_ok()
    }

    #[test]
    fn commands_keys_and_channels_are_each_checked() {
        for (rules, allowed, forbidden) in [
            ("~* +@all -@dangerous", "client setname a", "client kill id 1"),
            ("~* +@all -@dangerous", "set k v", "flushall"),
            ("~* +@all -@write +set", "set k v", "function flush"),
            ("~* +@read", "once c 1 get k", "once c 1 del k"),
            ("~* +@all", "once c 1 get k", "once c 1 once c 1 get k"),
            ("~* +config|get", "config get a", "config set a b"),
            ("~a* +@all", "mget a1 a2", "mget a1 b"),
            ("~a* +@all", "sort a", "sort a get b*"),
            ("~a* +@all", "georadius a 0 0 1 m store a", "georadius a 0 0 1 m storedist b"),
            ("%R~a* +@all", "eval_ro s 1 a", "eval s 1 a"),
            ("%W~a* +@all", "set a v", "set a v get"),
            ("%W~a* +@all", "set a get", "set a v get"),
            ("%W~a* +@all", "xadd a * method GET", "set a v ifeq w"),
            ("&a* +@all", "publish ab m", "subscribe ab b"),
            ("&a? +@all", "psubscribe a?", "psubscribe a*"),
        ] {
            assert!(allows(rules, allowed) && !allows(rules, forbidden), "{rules}");
        }
    }

    #[test]
    fn a_mistake_is_named_by_its_place_and_shows_no_password() {
        let users = parse_file("\u{feff}# Users\r\n\r\n  USER a ON >Secret +GET\r\n").unwrap();
        assert!(users["a"].is_on && users["a"].takes(b"Secret") && !users["a"].takes(b"secret"));
        for text in
            ["user a\nuser b on Secret", "user a\nuser a", "\nuser b #Secret", "\nuser b +@reed", "\nSecret"]
        {
            let error = parse_file(text).unwrap_err();
            assert!(error.starts_with("line 2: ") && !error.contains("Secret"), "{error}");
        }
    }
}
