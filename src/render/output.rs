//! Standard output, standard error and the exit status.

use std::{
    io::Write,
    process::{self, ExitCode},
};

use anstyle::AnsiColor;
use itertools::Itertools;
use serde::Serialize;
use shardwright_client::Error;

use super::text::plain;

/// Prints a line, in colour only on a terminal. If nobody reads any more, as after `| head`, the command ends
/// with the status that SIGPIPE gives. Status 0 would pass for a check that has succeeded.
pub fn print(text: &str) {
    if let Err(error) = writeln!(anstream::stdout().lock(), "{text}") {
        process::exit(if error.kind() == std::io::ErrorKind::BrokenPipe { 141 } else { 1 });
    }
}

/// Prints one result, as JSON or for people.
pub fn show<T: Serialize>(json: bool, result: &T, for_people: impl FnOnce(&T) -> String) {
    print(&if json {
        serde_json::to_string(result).expect("results are valid as JSON")
    } else {
        for_people(result)
    });
}

/// A line on standard error, about something that does not stop the command.
pub fn warn(text: &str) {
    let yellow = AnsiColor::Yellow.on_default().bold();
    writeln!(anstream::stderr(), "{yellow}note{yellow:#}: {}", plain(text)).ok();
}

/// A line on standard error, about how far the command has got.
pub fn progress(text: &str) {
    writeln!(anstream::stderr(), "{}", plain(text)).ok();
}

/// The failure of a check that could not tell. Its exit status is that of an unknown outcome.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Inconclusive(pub String);

pub fn failure(error: &anyhow::Error, json: bool) -> ExitCode {
    let refusal = error.downcast_ref::<Error>();
    if let Some(refusal) = refusal.filter(|_| json) {
        print(&serde_json::json!({ "error": refusal }).to_string());
    }
    let unknown = refusal.is_some_and(Error::is_outcome_unknown);
    let message = format!("{error:#}").replace("; nothing was changed", ". Nothing was changed.");
    let message = message.trim_end().lines().map(plain).join("\n");
    let red = AnsiColor::Red.on_default().bold();
    let mut stderr = anstream::stderr();
    writeln!(stderr, "{red}error{red:#}: {}{message}", if unknown { "the outcome is unknown: " } else { "" })
        .ok();
    let check =
        unknown.then_some("see whether it took effect with `shardwright history` or `shardwright status`");
    if let Some(help) = check.or(refusal.and_then(|refusal| refusal.help.as_deref())) {
        writeln!(stderr, "help: {}", plain(help)).ok();
    }
    ExitCode::from(if unknown || error.is::<Inconclusive>() { 3 } else { 1 })
}
