//! Explanations that join what the core knows now with what the flight recorder has kept.

use keelet_model::{Failure, PodName, control::Explanation};

use super::Control;

impl Control {
    pub(super) async fn explain(&self, name: PodName) -> Result<Option<Explanation>, Failure> {
        let asked = name.clone();
        if let Some(known) = self.core.ask(move |core, now| core.explain(&asked, now)).await? {
            return Ok(Some(self.recorder.complete(known).await));
        }
        let recorded = self.recorder.find(name.name.clone()).await?;
        Ok(recorded.into_iter().find(|each| (&each.pod.namespace, &each.pod.name) == (&name.namespace, &name.name)))
    }

    /// The recorder is asked only for a pod that the core does not know, so an old pod makes no name ambiguous.
    pub(super) async fn find(&self, word: String) -> Result<Vec<Explanation>, Failure> {
        let asked = word.clone();
        let mut found = Vec::new();
        for known in self.core.ask(move |core, now| core.find(&asked, now)).await? {
            found.push(self.recorder.complete(known).await);
        }
        if found.is_empty() { self.recorder.find(word).await } else { Ok(found) }
    }
}
