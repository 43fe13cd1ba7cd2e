//! The CLIENT commands. They are about this node's connections, and `all_nodes` adds those of the others.

use bytes::Bytes;
use shardwright_redis::{
    commands::args::{NOT_AN_INTEGER, SYNTAX, excerpt, unknown_subcommand, word, wrong_arity},
    resp::{self, Reply},
};

use super::Answered;
use crate::server::clients::{Activity, Client, Clients};

const MAX_NAME_BYTES: usize = 32 << 10;

type Filter<'a> = Box<dyn Fn(&Client) -> bool + 'a>;

pub(super) fn run(clients: &Clients, me: &Client, args: &[Bytes]) -> Answered {
    match (word(&args[0]).as_str(), &args[1..]) {
        ("id", []) => Ok(me.id.into()),
        ("getname", []) => {
            Ok(Some(me.details.lock().name.clone()).filter(|name| !name.is_empty()).map(Bytes::from).into())
        }
        ("setname", [name]) => set_name(me, name),
        ("setinfo", [attribute, value]) => {
            let plain = || plain(value, &excerpt(attribute, 128));
            match word(attribute).as_str() {
                "lib-name" => me.details.lock().library = plain()?,
                "lib-ver" => me.details.lock().library_version = plain()?,
                _ => return Err(format!("ERR Unrecognized option '{}'", excerpt(attribute, 128))),
            }
            Ok(Reply::OK)
        }
        ("info", []) => Ok(Reply::Text(describe(me))),
        // Nothing is ever evicted, and no key's last use is recorded.
        ("no-evict" | "no-touch", [setting]) => {
            matches!(&*word(setting), "on" | "off").then_some(Reply::OK).ok_or_else(|| SYNTAX.to_owned())
        }
        _ => about_clients(clients, me.id, args),
    }
}

/// The subcommands that are about other clients than the one with id `me`.
pub(in crate::server) fn about_clients(clients: &Clients, me: u64, args: &[Bytes]) -> Answered {
    match (word(&args[0]).as_str(), &args[1..]) {
        ("list", options) => {
            let filters = filters(me, options, false)?;
            Ok(Reply::Text(
                clients
                    .all()
                    .iter()
                    .filter(|it| filters.iter().all(|filter| filter(it)))
                    .map(|it| describe(it))
                    .collect(),
            ))
        }
        ("kill", [address]) => match kill(clients, &[Box::new(|it| it.endpoints.client == *address)]) {
            0 => Err("ERR No such client".to_owned()),
            _ => Ok(Reply::OK),
        },
        ("kill", options @ [_, ..]) => Ok(kill(clients, &filters(me, options, true)?).into()),
        ("unblock", [id, how @ ..]) if how.len() <= 1 => {
            let error = match how.first().map(|how| word(how)).as_deref() {
                None | Some("timeout") => None,
                Some("error") => Some(Reply::error("UNBLOCKED client unblocked via CLIENT UNBLOCK")),
                Some(_) => return Err("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR".to_owned()),
            };
            let id = resp::integer(id).ok_or(NOT_AN_INTEGER)?;
            let unblock = clients
                .all()
                .iter()
                .find(|it| it.id as i64 == id)
                .and_then(|it| it.details.lock().unblock.take());
            Ok(unblock.is_some_and(|unblock| unblock.send(error).is_ok()).into())
        }
        (
            known @ ("id" | "getname" | "setname" | "setinfo" | "info" | "kill" | "unblock" | "no-evict"
            | "no-touch" | "tracking" | "caching" | "getredir" | "trackinginfo" | "import-source"),
            _,
        ) => Err(wrong_arity(&format!("client|{known}"))),
        _ => Err(unknown_subcommand("CLIENT", &args[0])),
    }
}

/// Text that can stand in a line of CLIENT LIST.
fn plain(text: &[u8], what: &str) -> Result<String, String> {
    if !text.iter().all(u8::is_ascii_graphic) {
        return Err(format!("ERR {what} cannot contain spaces, newlines or special characters."));
    }
    if text.len() > MAX_NAME_BYTES {
        return Err("ERR a client name is larger than the limit of 32 KiB".to_owned());
    }
    Ok(String::from_utf8_lossy(text).into_owned())
}

pub(super) fn set_name(client: &Client, name: &[u8]) -> Answered {
    client.details.lock().name = plain(name, "Client names")?;
    Ok(Reply::OK)
}

fn kill(clients: &Clients, filters: &[Filter<'_>]) -> usize {
    clients
        .all()
        .iter()
        .filter(|it| filters.iter().all(|filter| filter(it)))
        .inspect(|it| it.stop.cancel())
        .count()
}

/// The options of LIST and KILL.
fn filters<'a>(me: u64, mut options: &'a [Bytes], mut skips_me: bool) -> Result<Vec<Filter<'a>>, String> {
    let mut filters: Vec<Filter<'a>> = Vec::new();
    while let [option, rest @ ..] = options {
        let value = rest.first().ok_or(SYNTAX)?;
        options = &rest[1..];
        match (word(option).as_str(), word(value).as_str()) {
            ("id", _) => {
                let ids: Vec<_> = rest.iter().map_while(|id| resp::integer(id)).collect();
                if ids.iter().any(|&id| id < 1) {
                    return Err("ERR client-id should be greater than 0".to_owned());
                }
                options = rest.get(ids.len()..).filter(|_| !ids.is_empty()).ok_or(SYNTAX)?;
                filters.push(Box::new(move |it| ids.contains(&(it.id as i64))));
            }
            ("addr", _) => filters.push(Box::new(move |it| it.endpoints.client == *value)),
            ("laddr", _) => filters.push(Box::new(move |it| it.endpoints.server == *value)),
            ("name", _) => filters.push(Box::new(move |it| it.details.lock().name == *value)),
            ("type", "normal") => filters.push(Box::new(|it| !it.is_subscriber())),
            ("type", "pubsub") => filters.push(Box::new(Client::is_subscriber)),
            ("type", "master" | "primary" | "replica" | "slave") => filters.push(Box::new(|_| false)),
            ("type", _) => return Err(format!("ERR Unknown client type '{}'", excerpt(value, 128))),
            ("user", _) => filters.push(Box::new(move |it| {
                it.details.lock().login.as_ref().is_some_and(|it| it.name == *value)
            })),
            ("maxage", _) => {
                let seconds = resp::integer(value).ok_or("ERR maxage is not an integer or out of range")?;
                filters.push(Box::new(move |it| it.connected.elapsed().as_secs() as i64 >= seconds));
            }
            ("skipme", answer @ ("yes" | "no")) => skips_me = answer == "yes",
            _ => return Err(SYNTAX.to_owned()),
        }
    }
    filters.push(Box::new(move |it| !skips_me || it.id != me));
    Ok(filters)
}

fn describe(client: &Client) -> String {
    let details = client.details.lock();
    let Activity {
        last_active,
        last_command,
        commands,
        database,
        subscriptions: [sub, psub, ssub],
        queued,
        watched,
        input_bytes,
        output_bytes,
        ..
    } = details.activity;
    let flags = [(sub + psub + ssub > 0, 'P'), (queued.is_some(), 'x'), (details.unblock.is_some(), 'b')];
    let flags: String = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
    let age = client.connected.elapsed();
    // Tools expect every one of these fields. A connection here has no `fd`, and no buffers but the two.
    format!(
        "id={} addr={} laddr={} fd=-1 name={} age={} idle={} flags={} db={database} sub={sub} psub={psub} ssub={ssub} multi={} watch={watched} \
         qbuf={input_bytes} qbuf-free=0 argv-mem=0 multi-mem=0 obl={output_bytes} oll=0 omem={output_bytes} tot-mem={} events=r cmd={last_command} \
         user={} redir=-1 resp={} lib-name={} lib-ver={} tot-cmds={commands}\n",
        client.id,
        client.endpoints.client,
        client.endpoints.server,
        details.name,
        age.as_secs(),
        age.saturating_sub(last_active).as_secs(),
        if flags.is_empty() { "N" } else { &flags },
        queued.map_or(-1, |count| count as i64),
        input_bytes + output_bytes,
        details.login.as_ref().map_or("default", |login| &login.name),
        if details.activity.is_resp3 { 3 } else { 2 },
        details.library,
        details.library_version,
    )
}
