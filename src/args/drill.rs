//! The options of `drill`.

use std::{ffi::OsString, time::Duration};

use clap::Args;
use humantime::parse_duration;

#[derive(Args)]
pub struct DrillArgs {
    /// How to ask a copy for a key, such as 'http://{server}/count?key={key}'. A 2xx is a claim to have served it
    #[arg(long, value_name = "URL")]
    pub probe: String,
    /// A header for the probe, such as 'X-User: {key}'
    #[arg(long, value_name = "NAME: VALUE")]
    pub header: Vec<String>,
    /// The probe's method
    #[arg(long, default_value = "GET")]
    pub method: String,
    /// How long to go on; one round of every fault takes about 15 leases
    #[arg(long = "for", default_value = "60s", value_parser = parse_duration, value_name = "DURATION")]
    pub length: Duration,
    /// Chooses the order of the faults, and their victims [default: a random one]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// The map's lease
    #[arg(long, default_value = "2s", value_parser = parse_duration, value_name = "DURATION")]
    pub lease: Duration,
    /// Your service. It gets SHARDWRIGHT_ENDPOINTS, SHARDWRIGHT_MAP, SHARDWRIGHT_GROUP, the HOST:PORT to listen on in SHARDWRIGHT_SERVER, and one more port in SHARDWRIGHT_SPARE_PORT
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}
