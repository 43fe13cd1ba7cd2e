//! Takes the names of other maps out of an error, for a caller that may read only some maps.
//!
//! The state machine words its refusals without knowing who asked, and every release must word them alike. So the three
//! that can name another map are changed here, on their way out.

use shardwright_proto::Error;

pub(super) fn without_other_maps(mut error: Error) -> Error {
    let ending = if error.message.ends_with("; nothing was changed") { "; nothing was changed" } else { "" };
    let before = |marker| error.message.split_once(marker).map(|(start, _)| start.to_owned());
    if let Some(no_such_map) = before(" (the controller has ") {
        error.message = no_such_map + ending;
    } else if let Some(no_such_group) = before(", but map ") {
        error.message = no_such_group + ending;
        error.help = Some("check --map".to_owned());
    } else if let Some(group) = before(" is registered with map ") {
        error.message = format!("{group} is not registered with this map{ending}");
        error.help = Some("check --map, or give its servers, as in NAME=HOST:PORT".to_owned());
    }
    error
}
