//! SORT and SORT_RO.

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;
use shardwright_rows::Level;

use super::{
    args::{SYNTAX, integer, word},
    lists, sets,
};
use crate::{
    data::{Keyspace, Result, refuse, wrong_type},
    pb::{Tree, record::Value},
    resp::{Reply, double},
};

#[derive(Default)]
struct Options<'a> {
    descending: bool,
    alphabetic: bool,
    limit: Option<(i64, i64)>,
    by: Option<&'a Bytes>,
    gets: Vec<&'a Bytes>,
    store: Option<&'a Bytes>,
}

/// Whether every key that `pattern` can make is in the slot of `key`. That takes a hash tag before any wildcard.
fn stays_in_slot(pattern: &[u8], key: &[u8]) -> bool {
    let fixed = pattern.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default();
    let tag = fixed
        .splitn(2, |&byte| byte == b'{')
        .nth(1)
        .and_then(|rest| rest.iter().position(|&byte| byte == b'}'));
    (fixed == pattern || tag.is_some_and(|length| length > 0)) && slot_of_key(fixed) == slot_of_key(key)
}

fn parse<'a>(space: &Keyspace<'_>, args: &'a [Bytes], may_store: bool) -> Result<Options<'a>> {
    let (mut options, mut rest) = (Options::default(), &args[2..]);
    let check = |name: &str, pattern: &[u8]| match space.database.is_some()
        || stays_in_slot(pattern, &args[1])
    {
        true => Ok(()),
        false => refuse(format!(
            "ERR {name} option of SORT denied in Cluster mode when keys formed by the pattern may be in different slots."
        )),
    };
    while let [option, after @ ..] = rest {
        rest = after.get(1..).unwrap_or_default();
        match (word(option).as_str(), after) {
            (order @ ("asc" | "desc"), _) => (options.descending, rest) = (order == "desc", after),
            ("alpha", _) => (options.alphabetic, rest) = (true, after),
            ("limit", [offset, count, after @ ..]) => {
                (options.limit, rest) = (Some((integer(offset)?, integer(count)?)), after)
            }
            ("store", [key, ..]) if may_store => options.store = Some(key),
            ("by", [pattern, ..]) if !pattern.contains(&b'*') => options.by = Some(pattern),
            ("by", [pattern, ..]) => options.by = check("BY", pattern).map(|()| Some(pattern))?,
            ("get", [pattern, ..]) if **pattern == *b"#" => options.gets.push(pattern),
            ("get", [pattern, ..]) => options.gets.push(check("GET", pattern).map(|()| pattern)?),
            _ => return refuse(SYNTAX),
        }
    }
    Ok(options)
}

/// The string, or with `->` the hash field, that a pattern names for `element`.
fn look_up(space: &mut Keyspace<'_>, pattern: &Bytes, element: &Bytes) -> Result<Option<Bytes>> {
    let Some(star) = pattern.iter().position(|&byte| byte == b'*') else {
        return Ok((**pattern == *b"#").then(|| element.clone()));
    };
    let rest = &pattern[star + 1..];
    let arrow = rest.windows(2).position(|it| it == b"->").filter(|arrow| arrow + 2 < rest.len());
    let entry =
        space.entry(&[&pattern[..star], element, &rest[..arrow.unwrap_or(rest.len())]].concat().into())?;
    match (entry.value(), arrow) {
        (Some(Value::Hash(hash)), Some(arrow)) => space.field(hash, &rest[arrow + 2..]),
        (Some(Value::Text(_) | Value::LongText(_)), None) => space.text(&entry),
        _ => Ok(None),
    }
}

pub fn sort<const MAY_STORE: bool>(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut options = parse(space, args, MAY_STORE)?;
    let mut sorts = options.by.is_none_or(|pattern| pattern.contains(&b'*'));
    let backward = options.descending && !sorts;
    // With no sorting, only the elements within the limit are read. Release 0.2 reads them all.
    let page = if sorts || space.level() < Level::THREE { None } else { options.limit };
    let ranks = |len: u64| {
        let (offset, count) = page.unwrap_or((0, -1));
        let start = len.min(offset.max(0) as u64);
        let end = len.min(start.saturating_add(count.cast_unsigned()));
        if backward { len - end..len - start } else { start..end }
    };
    let entry = space.entry(&args[1])?;
    options.limit.take_if(|_| page.is_some() && !matches!(entry.value(), Some(Value::Set(_))));
    let mut elements = match entry.value() {
        None => Vec::new(),
        Some(Value::List(list)) => {
            space.items(list, ranks(list.len), backward)?.into_iter().map(|item| item.value).collect()
        }
        Some(Value::SortedSet(set)) => {
            space.items(set, ranks(set.len), backward)?.iter().map(|item| item.member()).collect()
        }
        Some(Value::Set(set)) => {
            if !sorts && options.store.is_some() {
                (sorts, options.alphabetic, options.by) = (true, true, None);
            }
            sets::members(space, set)?
        }
        Some(_) => return wrong_type(),
    };
    if sorts {
        let mut weighed = Vec::with_capacity(elements.len());
        for element in elements {
            let text =
                options.by.map_or(Ok(Some(element.clone())), |pattern| look_up(space, pattern, &element))?;
            let number = match text.as_deref().filter(|_| !options.alphabetic) {
                Some(text) => double::parse(text.trim_ascii_start())
                    .ok_or("ERR One or more scores can't be converted into double")?,
                None => 0.0,
            };
            weighed.push((
                number + 0.0,
                if options.alphabetic { text } else { Some(element.clone()) },
                element,
            ));
        }
        weighed.sort_by(|a, b| {
            let order = a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1));
            if options.descending { order.reverse() } else { order }
        });
        elements = weighed.into_iter().map(|(.., element)| element).collect();
    }

    let (offset, count) = options.limit.unwrap_or((0, -1));
    let mut values = Vec::new();
    for element in elements.into_iter().skip(offset.max(0) as usize).take(count.cast_unsigned() as usize) {
        for pattern in &options.gets {
            let repeated = if pattern[..] == *b"#" && !space.is_replay { element.len() } else { 0 };
            space.count_reply_bytes((repeated + crate::limits::ARGUMENT_OVERHEAD_BYTES) as u64)?;
            values.push(look_up(space, pattern, &element)?);
        }
        values.extend(options.gets.is_empty().then_some(Some(element)));
    }
    let Some(key) = options.store else { return Ok(Reply::array(values)) };
    let mut list = Tree::default();
    space.splice(
        &mut list,
        0..0,
        values.into_iter().map(|value| lists::element(&value.unwrap_or_default())).collect(),
    )?;
    Ok(space.overwrite(key, Value::List, list)?.into())
}
