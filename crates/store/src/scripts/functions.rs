//! The FUNCTION command.

use std::time::Duration;

use bytes::Bytes;
use shardwright_host::off_thread;
use shardwright_redis::{
    commands::{
        args::{SYNTAX, excerpt, unknown_subcommand, word, wrong_arity},
        dump::WRONG_PAYLOAD,
        glob,
    },
    lua::library_name,
    rdb::{Payload, libraries_payload},
    resp::Reply,
};
use tokio::time::Instant;

use super::Scripts;
use crate::{
    machine::digest_of,
    pb::{Library, LibraryChange, ScriptChange, library_change::OnConflict},
};

const RESTORE_TIME: Duration = Duration::from_secs(5);

fn describe(library: &Library, with_code: bool) -> Reply {
    let functions = library.functions.iter().map(|function| {
        Reply::map([
            ("name", function.name.clone().into()),
            ("description", function.description.clone().map(Bytes::from).into()),
            (
                "flags",
                Reply::Set(function.flags.iter().map(|flag| Reply::Line(flag.clone().into())).collect()),
            ),
        ])
    });
    let facts = [
        ("library_name", library.name.clone().into()),
        ("engine", "LUA".into()),
        ("functions", Reply::array(functions)),
    ];
    Reply::map(facts.into_iter().chain(with_code.then(|| ("library_code", library.source.clone().into()))))
}

impl Scripts {
    pub(super) async fn function_command(&self, args: &[Bytes]) -> Result<Reply, Reply> {
        let libraries = self.node.published.latest().state.libraries.clone();
        let (subcommand, mut change) = (word(&args[1]), LibraryChange::default());
        let is = |arg: &Bytes, names: &[&str]| names.contains(&word(arg).as_str());
        let mut reply = Reply::OK;
        match (subcommand.as_str(), &args[2..]) {
            ("load", [options @ .., source]) if options.iter().all(|it| is(it, &["replace"])) => {
                let (name, _) = library_name(source).map_err(Reply::Error)?;
                if options.is_empty() && libraries.contains_key(&name) {
                    return Err(Reply::Error(format!("ERR Library '{name}' already exists")));
                }
                let library = self.compile(source.clone()).await?;
                change.set_on_conflict(if options.is_empty() {
                    OnConflict::Refuse
                } else {
                    OnConflict::Replace
                });
                reply = library.name.clone().into();
                change.load.push(library);
            }
            ("restore", [payload, policy @ ..]) if policy.len() <= 1 => {
                match policy.first().map(|it| word(it)).as_deref() {
                    None | Some("append") => {}
                    Some("replace") => change.set_on_conflict(OnConflict::Replace),
                    Some("flush") => change.flush = true,
                    _ => {
                        return Err(Reply::error(
                            "ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
                        ));
                    }
                }
                let deadline = Instant::now() + RESTORE_TIME;
                for source in Payload::open(payload)
                    .and_then(|it| it.libraries().ok())
                    .ok_or(Reply::error(WRONG_PAYLOAD))?
                {
                    if Instant::now() > deadline {
                        return Err(Reply::error(
                            "ERR the libraries take over 5 seconds to load, and none was restored",
                        ));
                    }
                    change.load.push(self.compile(source).await?);
                }
            }
            ("delete", [name]) => {
                change.delete = excerpt(name, name.len());
                libraries.get(&change.delete).ok_or(Reply::error("ERR Library not found"))?;
            }
            ("flush", options)
                if options.len() <= 1 && options.iter().all(|it| is(it, &["sync", "async"])) =>
            {
                change.flush = true
            }
            ("list", options) => return list(libraries.values(), options),
            ("dump", []) => return Ok(libraries_payload(libraries.values().map(|it| &it.source)).into()),
            ("kill", []) => return self.kill_command(),
            ("load", [options @ .., _]) => {
                let unknown = options.iter().find(|it| !is(it, &["replace"])).map(|it| excerpt(it, 1024));
                return Err(Reply::Error(format!(
                    "ERR Unknown option given: {}",
                    unknown.unwrap_or_default()
                )));
            }
            ("flush", _) => return Err(Reply::error(SYNTAX)),
            ("load" | "restore" | "delete" | "dump" | "kill", _) => {
                return Err(Reply::Error(wrong_arity(&format!("function|{subcommand}"))));
            }
            _ => return Err(Reply::Error(unknown_subcommand("FUNCTION", &args[1]))),
        }
        if !change.load.is_empty() {
            self.node.replica.require_room().map_err(|full| Reply::Error(format!("OOM {full}")))?;
        }
        let after = self.node.published.latest().state.libraries_after(&change).map_err(Reply::Error)?;
        let change = ScriptChange { libraries: Some(change), ..Default::default() };
        self.change(change, || self.node.published.latest().state.libraries == after).await.map(|()| reply)
    }

    async fn compile(&self, source: Bytes) -> Result<Library, Reply> {
        let (name, _) = library_name(&source).map_err(Reply::Error)?;
        let (surroundings, code) = (self.surroundings.clone(), source.clone());
        let checked = off_thread(move || surroundings.interpreters.check_library(&code)).await;
        let functions = checked.ok_or(Reply::error("ERR the library could not be loaded"))??;
        Ok(Library { name, digest: digest_of(&source), source, functions })
    }
}

fn list<'a>(libraries: impl Iterator<Item = &'a Library>, options: &[Bytes]) -> Result<Reply, Reply> {
    let (mut with_code, mut pattern, mut options) = (false, None, options.iter());
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "withcode" if !with_code => with_code = true,
            "libraryname" if pattern.is_none() => {
                pattern = Some(options.next().ok_or(Reply::error("ERR library name argument was not given"))?)
            }
            _ => return Err(Reply::Error(format!("ERR Unknown argument {}", excerpt(option, 128)))),
        }
    }
    let wanted = libraries.filter(|it| {
        pattern.is_none_or(|pattern| {
            glob::matches(&pattern.to_ascii_lowercase(), it.name.to_lowercase().as_bytes())
        })
    });
    Ok(Reply::array(wanted.map(|it| describe(it, with_code))))
}
