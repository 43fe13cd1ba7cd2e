//! CLIENT TRACKING: one connection's part in caching on the client's side.

use bytes::Bytes;
use shardwright_redis::{
    commands::{
        args::{NOT_AN_INTEGER, SYNTAX, word},
        table,
    },
    limits::MAX_KEY_BYTES,
    resp::{self, Reply},
};

use super::{RedisServer, clients::Client};
use crate::{job::Job, node::StoreNode};

/// Each change is compared with every prefix.
const MAX_PREFIXES: usize = 256;

/// Dropping it ends the tracking.
pub(super) struct Tracking<'a> {
    node: &'a StoreNode,
    client: u64,
    /// Absent while it is off.
    options: Option<Options>,
    /// CLIENT CACHING was the last command, or came before the open transaction.
    is_exception: bool,
}

#[derive(Default)]
struct Options {
    redirect: Option<i64>,
    prefixes: Vec<Bytes>,
    is_broadcast: bool,
    opts_in: bool,
    opts_out: bool,
    no_loop: bool,
}

impl Options {
    fn parse(args: &[Bytes]) -> Result<Self, String> {
        let (mut options, mut args) = (Self::default(), args.iter());
        while let Some(arg) = args.next() {
            match word(arg).as_str() {
                "redirect" => {
                    options.redirect = Some(resp::integer(args.next().ok_or(SYNTAX)?).ok_or(NOT_AN_INTEGER)?)
                }
                "prefix" => options.prefixes.push(args.next().ok_or(SYNTAX)?.to_vec().into()),
                "bcast" => options.is_broadcast = true,
                "optin" => options.opts_in = true,
                "optout" => options.opts_out = true,
                "noloop" => options.no_loop = true,
                _ => return Err(SYNTAX.to_owned()),
            }
        }
        let error = match &options {
            Self { is_broadcast: false, prefixes, .. } if !prefixes.is_empty() => {
                "PREFIX option requires BCAST mode to be enabled"
            }
            Self { is_broadcast: true, opts_in, opts_out, .. } if *opts_in || *opts_out => {
                "OPTIN and OPTOUT are not compatible with BCAST"
            }
            Self { opts_in: true, opts_out: true, .. } => "You can't specify both OPTIN mode and OPTOUT mode",
            _ => return Ok(options),
        };
        Err(format!("ERR {error}"))
    }
}

impl<'a> Tracking<'a> {
    pub fn new(node: &'a StoreNode, client: u64) -> Self {
        Self { node, client, options: None, is_exception: false }
    }

    /// Gives `None` if `args` are another subcommand of CLIENT.
    pub fn command(
        &mut self,
        server: &RedisServer,
        me: &Client,
        args: &[Bytes],
    ) -> Option<Result<Reply, String>> {
        let redirect = self.options.as_ref().map_or(-1, |it| it.redirect.unwrap_or(0));
        Some(match (word(&args[0]).as_str(), &args[1..]) {
            ("tracking", [setting, options @ ..]) => {
                match (word(setting).as_str(), Options::parse(options)) {
                    ("on", options) => options.and_then(|options| self.start(server, me, options)),
                    ("off", _) => {
                        *self = Self::new(self.node, self.client);
                        Ok(Reply::OK)
                    }
                    _ => Err(SYNTAX.to_owned()),
                }
            }
            ("caching", [setting]) => self.make_exception(&word(setting)),
            ("getredir", []) => Ok(redirect.into()),
            ("trackinginfo", []) => {
                let off = Options::default();
                let it = self.options.as_ref().unwrap_or(&off);
                let flags = [
                    (true, if self.options.is_some() { "on" } else { "off" }),
                    (it.is_broadcast, "bcast"),
                    (it.opts_in, "optin"),
                    (it.opts_out, "optout"),
                    (self.is_exception, if it.opts_in { "caching-yes" } else { "caching-no" }),
                    (it.no_loop, "noloop"),
                    (
                        it.redirect.is_some_and(|id| server.clients.get(id as u64).is_none()),
                        "broken_redirect",
                    ),
                ];
                let flags = Reply::Set(flags.into_iter().filter(|it| it.0).map(|it| it.1.into()).collect());
                Ok(Reply::map([
                    ("flags", flags),
                    ("redirect", redirect.into()),
                    ("prefixes", Reply::array(it.prefixes.clone())),
                ]))
            }
            _ => return None,
        })
    }

    fn start(&mut self, server: &RedisServer, me: &Client, mut options: Options) -> Result<Reply, String> {
        let find =
            |id| server.clients.get(id as u64).ok_or("ERR The client ID you want redirect to does not exist");
        let redirect = options.redirect.map(find).transpose()?.map(|it| (it.id, it.mailbox.clone()));
        if let Some(old) = &self.options {
            if (old.is_broadcast, old.opts_in, old.opts_out)
                != (options.is_broadcast, options.opts_in, options.opts_out)
            {
                return Err("ERR turn tracking off before you change its mode".to_owned());
            }
            options.prefixes.extend(old.prefixes.iter().cloned());
        }
        if options.is_broadcast && options.prefixes.is_empty() {
            options.prefixes.push(Bytes::new());
        }
        if options.prefixes.len() > MAX_PREFIXES || options.prefixes.iter().any(|it| it.len() > MAX_KEY_BYTES)
        {
            return Err(format!("ERR the limit is {MAX_PREFIXES} prefixes, of 16 KiB each"));
        }
        let user = me.details.lock().login.as_ref().and_then(|login| login.user.clone());
        if user.is_some_and(|user| !options.prefixes.iter().all(|prefix| user.may_read_all_under(prefix))) {
            return Err("NOPERM No permissions to access every key under a prefix".to_owned());
        }
        let tracked = &self.node.published.tracked;
        tracked.start(self.client, me.mailbox.clone(), redirect, options.prefixes.clone());
        // It may have left since it was found.
        if let Some(id) = options.redirect.filter(|&id| find(id).is_err()) {
            tracked.note_gone(id as u64);
        }
        self.options = Some(options);
        Ok(Reply::OK)
    }

    fn make_exception(&mut self, setting: &str) -> Result<Reply, String> {
        let error = match (self.options.as_ref().map(|it| (it.opts_in, it.opts_out)), setting) {
            (Some((true, _)), "yes") | (Some((_, true)), "no") => {
                self.is_exception = true;
                return Ok(Reply::OK);
            }
            (None, _) => {
                "can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled"
            }
            (_, "yes") => "YES is only valid when tracking is enabled in OPTIN mode.",
            (_, "no") => "NO is only valid when tracking is enabled in OPTOUT mode.",
            _ => return Err(SYNTAX.to_owned()),
        };
        Err(format!("ERR CLIENT CACHING {error}"))
    }

    pub fn end_exception(&mut self) {
        self.is_exception = false;
    }

    /// Call this just before the job runs.
    pub fn note(&self, job: &Job) {
        let (Some(options), tracked) = (&self.options, &self.node.published.tracked) else { return };
        let may_cache = options.opts_in == self.is_exception;
        let hears_late = job.may_write() && !options.no_loop && !self.node.replica.status().is_leader();
        for (spec, args) in job.calls().filter_map(|args| Some((table::find(args.first()?)?, args))) {
            for key in spec.keys.of(args).filter(|_| spec.uses_keys()) {
                if hears_late && spec.may_write() {
                    tracked.note_own_write(self.client, key);
                }
                if may_cache && !spec.writes() {
                    tracked.note_read(self.client, key);
                }
            }
        }
    }
}

impl Drop for Tracking<'_> {
    fn drop(&mut self) {
        if self.options.is_some() {
            self.node.published.tracked.stop(self.client);
        }
    }
}
