//! What an archive has of one cluster.

use futures::{StreamExt, stream};
use shardwright_host::blocking;
use shardwright_proto::v1::Span;
use shardwright_replica::backup::Provenance;

use crate::{
    bucket::{Bucket, Folder, Listing},
    error::{Error, Result},
    graph::Graph,
    names::Name,
    objects::{Head, Manifest},
};

/// How many small objects are read at once.
pub(crate) const READS_AT_ONCE: usize = 8;

pub struct Timeline {
    pub(crate) folder: Folder,
    pub(crate) listing: Listing,
    pub(crate) graph: Graph,
    pub(crate) heads: Vec<(Name, Head)>,
    /// Why the others could not be read.
    bad_heads: Vec<String>,
    pub provenance: Provenance,
}

impl Timeline {
    /// Every cluster in the archive, by purpose and then oldest first.
    pub async fn all(bucket: &Bucket) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for folder in bucket.list(&bucket.root).await?.into_keys() {
            all.push(Self::read(bucket.folder(folder)).await?);
        }
        all.retain(|it| !it.heads.is_empty() || !it.bad_heads.is_empty() || !it.graph.bases.is_empty());
        all.sort_by_cached_key(|it| (it.provenance.purpose.clone(), it.end()));
        Ok(all)
    }

    pub(crate) async fn read(folder: Folder) -> Result<Self> {
        // Heads first. Whatever one speaks of was written before it, and so is in the listing.
        let (mut heads, mut bad_heads) = (Vec::new(), Vec::new());
        let names: Vec<_> = folder.list("head").await?.into_keys().collect();
        let reading = stream::iter(names).map(|name| {
            let folder = folder.clone();
            async move { (name, folder.get::<Head>(name).await) }
        });
        for (name, head) in reading.buffered(READS_AT_ONCE).collect::<Vec<_>>().await {
            match head {
                Ok(head) => heads.push((name, head)),
                Err(Error::Missing(_)) => {}
                Err(damage @ Error::Damaged(_)) => bad_heads.push(damage.to_string()),
                Err(error) => return Err(error),
            }
        }
        let listing = folder.list("").await?;
        let ends = heads.iter().map(|(_, head)| (head.at, head.until));
        let graph = blocking(|| Graph::new(listing.keys().copied(), ends));
        heads.sort_by_key(|(_, head)| graph.rank((head.until, head.at.index)));
        let owner = match (heads.last(), graph.bases.last()) {
            (Some((_, head)), _) => Some(head.owner.clone()),
            (None, Some(&base)) => Some(folder.get::<Manifest>(Name::Base(base)).await?.owner),
            (None, None) => None,
        };
        let unknown = || Provenance { purpose: folder.name.clone(), ..Default::default() };
        Ok(Self {
            provenance: owner.map_or_else(unknown, Into::into),
            folder,
            listing,
            graph,
            heads,
            bad_heads,
        })
    }

    pub fn window(&self) -> Vec<Span> {
        self.graph.window()
    }

    /// The last time that anything was archived.
    pub fn end(&self) -> u64 {
        self.graph.end().0
    }

    pub fn bytes(&self) -> u64 {
        self.listing.values().sum()
    }

    pub fn folder(&self) -> &str {
        &self.folder.name
    }

    pub(crate) fn newest_head(&self) -> Option<&Head> {
        self.heads.last().map(|(_, head)| head)
    }

    /// Whether it can be told where the log ends.
    pub(crate) fn knows_its_end(&self) -> bool {
        !self.heads.is_empty() && self.bad_heads.is_empty()
    }

    /// What is missing or damaged, as far as the names and the heads show. Each is a sentence.
    pub fn losses(&self) -> Vec<String> {
        let missing = |name: &dyn std::fmt::Display| Error::Missing(self.folder.label(name)).to_string();
        let loose = self.graph.loose_ends();
        let base = self.newest_head().and_then(|head| Name::parse(&head.base));
        let mut losses = self.bad_heads.clone();
        losses.extend((self.heads.is_empty() && self.bad_heads.is_empty()).then(|| missing(&"head/*")));
        losses.extend(base.filter(|name| !self.listing.contains_key(name)).map(|name| missing(&name)));
        losses.extend(loose.iter().map(|end| missing(&format_args!("log/*-{end}-*"))));
        losses
    }
}
