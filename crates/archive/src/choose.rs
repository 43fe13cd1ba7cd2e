//! Which of an archive's clusters a restore is of, and which moment. It refuses rather than guess.

use crate::{
    error::{Error, Result},
    moment::{format_time, format_window},
    names::Base,
    objects::Head,
    timeline::Timeline,
};

/// Groups whose archives end further apart than this did not stop together.
const MAX_SPREAD_MS: u64 = 60_000;

/// A restore that the archive has every object for, as far as their names show.
pub struct Choice<'a> {
    pub timeline: &'a Timeline,
    /// Absent for all that there is.
    pub time: Option<u64>,
    pub(crate) base: Base,
}

fn windows(timelines: &[&Timeline]) -> String {
    let each = |it: &&Timeline| {
        let id = if timelines.len() > 1 {
            format!(" (cluster {:016x})", it.provenance.cluster)
        } else {
            String::new()
        };
        format!("The window of the {}{id} is {}", it.provenance.purpose, format_window(&it.window()))
    };
    timelines.iter().map(each).collect::<Vec<_>>().join(". ")
}

/// `timelines` are those of one purpose, oldest first. `time` is an error if what the user wrote is no time.
pub fn choose<'a>(
    timelines: &[&'a Timeline],
    time: std::result::Result<Option<u64>, String>,
) -> Result<Choice<'a>> {
    let refuse = |cause: &str| {
        let losses = timelines.iter().flat_map(|it| it.losses()).take(8).map(|it| format!("; {it}"));
        Error::Refused(format!("{cause}{}. {}", losses.collect::<String>(), windows(timelines)))
    };
    let time = time.map_err(|cause| refuse(&cause))?;
    let rivals: Vec<_> = match (time, timelines.last()) {
        (Some(_), _) | (_, None) => timelines.iter().filter(|it| it.graph.base_for(time).is_some()).collect(),
        // A cluster gives way to one that was restored from it, or from the same source, after it had stopped.
        (None, Some(last)) => {
            let began = last.window().first().map_or(u64::MAX, |span| span.from_ms).min(last.end());
            let gives_way =
                |it: &Timeline| it.provenance.lineage == last.provenance.lineage && it.end() < began;
            timelines.iter().filter(|it| !gives_way(it)).collect()
        }
    };
    let timeline = match rivals[..] {
        [only] => *only,
        [] => {
            return Err(refuse(&format!("{} is outside the window", format_time(time.unwrap_or_default()))));
        }
        _ => return Err(refuse("several clusters have used this archive; choose one with --cluster")),
    };
    match timeline.graph.base_for(time).filter(|_| time.is_some() || timeline.knows_its_end()) {
        Some(base) => Ok(Choice { timeline, time, base }),
        None => Err(refuse("the newest moment cannot be restored, so choose one with --at")),
    }
}

/// The newest moment at which each shard of a store is in some group's archive. `groups` has the newest timeline of
/// each. It gives `None` if each may go to its own end, because no shard has moved since the first of them ended.
pub fn common_moment(groups: &[&Timeline]) -> Result<Option<u64>> {
    let heads: Vec<_> = groups.iter().filter_map(|it| it.newest_head()).collect();
    match last_common_end(&heads).filter(|_| groups.len() > 1) {
        Some(end) if end + MAX_SPREAD_MS < newest_time(&heads) => Err(Error::Refused(format!(
            "shards moved after the archive of one of the store's groups had ended, so choose a moment with --at. {}",
            windows(groups)
        ))),
        moment => Ok(moment),
    }
}

fn newest_time(heads: &[&Head]) -> u64 {
    heads.iter().map(|head| head.until.max(head.handoff_time)).max().unwrap_or(0)
}

/// The first end of an archive, if a shard has moved since.
fn last_common_end(heads: &[&Head]) -> Option<u64> {
    // A group that had no shard, and stopped long before another, was retired. One that stopped just before may have got some.
    let newest = newest_time(heads);
    let in_use = heads.iter().filter(|head| head.handoff_mark != 0 || head.until + MAX_SPREAD_MS >= newest);
    in_use.map(|head| head.until).min().filter(|&end| heads.iter().any(|head| end < head.handoff_time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_was_drained_and_stopped_takes_the_others_back_only_if_they_stopped_with_it() {
        let drained = Head { until: 100_000, handoff_time: 99_000, ..Default::default() };
        let end_if_other_ran = |until| {
            let other = Head { until, handoff_mark: 1, handoff_time: 101_000, ..Default::default() };
            last_common_end(&[&drained, &other])
        };
        assert_eq!([102_000, 500_000_000].map(end_if_other_ran), [Some(100_000), None]);
    }
}
