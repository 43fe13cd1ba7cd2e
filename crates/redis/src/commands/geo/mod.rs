//! The GEO commands. Their keys are sorted sets, whose scores are places.

mod earth;
pub(super) mod search;

use bytes::Bytes;

use self::earth::{MAX_LATITUDE, Point};
use super::{
    args::{SYNTAX, float, word},
    sorted_sets::members::zadd,
};
use crate::{
    data::{Keyspace, Result, refuse},
    resp::Reply,
};

fn point(longitude: &[u8], latitude: &[u8]) -> Result<Point> {
    let (longitude, latitude) = (float(longitude)?, float(latitude)?);
    if longitude.abs() > 180.0 || latitude.abs() > MAX_LATITUDE {
        return refuse(format!("ERR invalid longitude,latitude pair {longitude:.6},{latitude:.6}"));
    }
    Ok(Point { longitude, latitude })
}

/// In metres.
fn unit(arg: &[u8]) -> Result<f64> {
    match word(arg).as_str() {
        "m" => Ok(1.0),
        "km" => Ok(1000.0),
        "ft" => Ok(0.3048),
        "mi" => Ok(1609.34),
        _ => refuse("ERR unsupported unit provided. please use M, KM, FT, MI"),
    }
}

fn coordinates(point: Point) -> Reply {
    Reply::array([point.longitude, point.latitude])
}

fn distance(length: f64) -> Reply {
    format!("{length:.4}").into()
}

fn places(space: &mut Keyspace<'_>, key: &Bytes, members: &[Bytes]) -> Result<Vec<Option<Point>>> {
    let set = space.entry(key)?.sorted_set()?;
    members.iter().map(|member| Ok(space.score(&set, member)?.map(Point::of_score))).collect()
}

pub fn geoadd(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let options: Vec<_> =
        args[2..].iter().map(|it| word(it)).take_while(|it| ["nx", "xx", "ch"].contains(&&**it)).collect();
    let (front, rest) = args.split_at(2 + options.len());
    let (triples, []) = rest.as_chunks() else { return refuse(SYNTAX) };
    if ["nx", "xx"].iter().all(|name| options.iter().any(|it| it == name)) {
        return refuse(SYNTAX);
    }
    let mut as_zadd = front.to_vec();
    for [longitude, latitude, member] in triples {
        as_zadd.extend([point(longitude, latitude)?.score().to_string().into(), member.clone()]);
    }
    zadd::<false>(space, &as_zadd)
}

pub fn geopos(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::array(
        places(space, &args[1], &args[2..])?.into_iter().map(|it| it.map_or(Reply::NullArray, coordinates)),
    ))
}

pub fn geohash(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    Ok(Reply::array(
        places(space, &args[1], &args[2..])?.into_iter().map(|it| it.map(|it| Bytes::from(it.geohash()))),
    ))
}

pub fn geodist(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let unit = match &args[4..] {
        [] => 1.0,
        [name] => unit(name)?,
        _ => return refuse(SYNTAX),
    };
    Ok(match places(space, &args[1], &args[2..4])?[..] {
        [Some(from), Some(to)] => distance(from.distance(to) / unit),
        _ => Reply::Null,
    })
}
