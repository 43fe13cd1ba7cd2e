//! The ACL command. Users come from a file, so it changes nothing.

use bytes::Bytes;
use shardwright_redis::{
    commands::{
        args::{excerpt, word},
        flags::CATEGORIES,
        table::{self, COMMANDS},
    },
    resp::Reply,
};

use super::Answered;
use crate::{node::StoreSettings, server::login::DEFAULT_USER};

pub(super) fn run(settings: &StoreSettings, me: &str, args: &[Bytes]) -> Answered {
    let mut users = settings.users.as_ref().map(|users| (*users.get()).clone()).unwrap_or_default();
    if settings.users.is_none() || settings.passwords.is_some() {
        let unlimited = shardwright_redis::acl::User::parse(&format!("{DEFAULT_USER} on ~* &* +@all"))?;
        users.entry(DEFAULT_USER.to_owned()).or_insert(unlimited.into());
    }
    match (word(&args[0]).as_str(), &args[1..]) {
        ("whoami", []) => Ok(me.to_owned().into()),
        ("users", []) => Ok(Reply::array(users.into_keys())),
        ("list", []) => Ok(Reply::array(users.values().map(|user| format!("user {}", user.permissions())))),
        ("cat", []) => Ok(Reply::array(CATEGORIES.iter().map(|(name, _)| *name))),
        ("cat", [category]) => match word(category) {
            name if CATEGORIES.iter().any(|(it, _)| *it == name) => {
                Ok(Reply::array(COMMANDS.iter().filter(|it| it.is_in_category("", &name)).map(|it| it.name)))
            }
            _ => Err(format!("ERR Unknown category '{}'", excerpt(category, 128))),
        },
        ("dryrun", [name, command @ ..]) => {
            let name = excerpt(name, 1024);
            let user = users.get(&name).ok_or_else(|| format!("ERR User '{name}' not found"))?;
            let checked = user.check(table::resolve(command)?, command);
            Ok(checked.map_or_else(|why| why.trim_start_matches("NOPERM ").to_owned().into(), |()| Reply::OK))
        }
        _ => Err("ERR this form of ACL is not supported. Users come from --acl-file, which is read again when it changes. \
            Try ACL HELP."
            .to_owned()),
    }
}
