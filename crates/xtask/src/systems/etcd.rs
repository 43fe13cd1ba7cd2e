//! etcd at its defaults, and the few fields of its gRPC API that the benchmarks use.

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use http::uri::PathAndQuery;
use prost::Message;
use shardwright_host::{Channel, System};
use shardwright_testkit::{Cluster, Process, eventually, free_address};
use tonic::{Request, Streaming, client::Grpc};
use tonic_prost::ProstCodec;

use super::{
    Distance,
    driver::{Driver, VALUE_BYTES, Work, key},
};

/// A put; without its value, a range request or the start of a watch.
#[derive(Message)]
struct Key {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct Found {
    #[prost(bytes, repeated, tag = 2)]
    pairs: Vec<Vec<u8>>,
}

#[derive(Message)]
struct NewWatch {
    #[prost(message, tag = 1)]
    create: Option<Key>,
}

#[derive(Message)]
pub struct Watched {
    #[prost(bytes, repeated, tag = 11)]
    pub events: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = 2)]
    member: u64,
}

#[derive(Message)]
struct Status {
    #[prost(message, tag = 1)]
    header: Option<Header>,
    #[prost(uint64, tag = 4)]
    leader: u64,
}

pub struct Etcd {
    pub nodes: Vec<Process>,
    addresses: [String; 3],
}

#[derive(Clone)]
pub struct EtcdDriver(Grpc<Channel>, Work);

impl Etcd {
    pub async fn start(cluster: &Cluster, distance: Distance) -> Self {
        let [addresses, peers] = [(); 2].map(|()| [(); 3].map(|()| free_address()));
        let routes = peers.each_ref().map(|peer| distance.route_to(peer));
        let members = routes.iter().enumerate().map(|(place, peer)| format!("etcd{place}=http://{peer}"));
        let members = members.collect::<Vec<_>>().join(",");
        let node = |place: usize| {
            let client = &addresses[place];
            let peer = &peers[place];
            let route = &routes[place];
            let flags = format!(
                "--name etcd{place} --initial-cluster {members} --listen-client-urls http://{client} \
                 --advertise-client-urls http://{client} --listen-peer-urls http://{peer} \
                 --initial-advertise-peer-urls http://{route}"
            );
            let mut command = distance.command(cluster, "etcd");
            command.args(flags.split_whitespace());
            cluster.spawn(&format!("etcd{place}"), command)
        };
        let etcd = Self { nodes: (0..3).map(node).collect(), addresses };
        etcd.leader().await;
        etcd
    }

    pub fn connect(&self, place: usize, work: Work) -> EtcdDriver {
        EtcdDriver(Grpc::new(System::host(Default::default()).channel(&self.addresses[place])), work)
    }

    /// The leader's place in `nodes`, once every node knows it.
    pub async fn leader(&self) -> usize {
        eventually("etcd has a leader", async || {
            let mut leader = None;
            for place in 0..3 {
                let status: Status = self
                    .connect(place, Work::Read)
                    .call("/etcdserverpb.Maintenance/Status", ())
                    .await
                    .ok()?;
                (status.leader != 0).then_some(())?;
                leader = leader.or((status.header?.member == status.leader).then_some(place));
            }
            leader
        })
        .await
    }
}

impl EtcdDriver {
    async fn call<R: Message + Default + 'static>(
        &mut self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<R> {
        Ok(self
            .0
            .unary(Request::new(request), PathAndQuery::from_static(path), ProstCodec::default())
            .await?
            .into_inner())
    }

    /// Returns once the watch is in place.
    pub async fn watch(mut self, number: u32) -> Result<Streaming<Watched>> {
        let create = NewWatch { create: Some(Key { key: key(number), value: Vec::new() }) };
        let requests = stream::iter([create]).chain(stream::pending());
        let path = "/etcdserverpb.Watch/Watch";
        let opened =
            self.0.streaming(Request::new(requests), PathAndQuery::from_static(path), ProstCodec::default());
        let mut events: Streaming<Watched> = opened.await?.into_inner();
        events.message().await?;
        Ok(events)
    }
}

impl Driver for EtcdDriver {
    async fn request(&mut self, number: u32, value: &[u8]) -> Result<()> {
        if self.1 == Work::Write {
            return self.call("/etcdserverpb.KV/Put", Key { key: key(number), value: value.to_vec() }).await;
        }
        let found: Found =
            self.call("/etcdserverpb.KV/Range", Key { key: key(number), value: Vec::new() }).await?;
        ensure!(found.pairs.first().is_some_and(|pair| pair.len() > VALUE_BYTES), "etcd has no key {number}");
        Ok(())
    }
}
