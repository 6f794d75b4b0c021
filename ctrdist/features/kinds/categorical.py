"""`kind: categorical`: one id in each cell."""

from ctrdist.config.features import JobMarkers, Markers
from ctrdist.features.keyed import KeyedFeature, KeyEncoder
from ctrdist.features.stacks import StackedId, Stacks


class Categorical(KeyedFeature):
    @property
    def can_be_target(self) -> bool:
        return not self.train_only

    def usual_markers(self, job: JobMarkers) -> Markers:
        return job.ids

    def encoder_class(self) -> type["CategoricalEncoder"]:
        return CategoricalEncoder


class CategoricalEncoder(KeyEncoder[Categorical]):
    def join(self, stacks: Stacks) -> None:
        tries_as_given = self.state.old_spelling if self.field.counted else not self.field.respelled
        stacks.ids.append(StackedId(self.field, self.markers, self.vocabulary, tries_as_given))
