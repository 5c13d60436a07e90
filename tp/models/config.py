"""The keys that say which model a job takes."""

from typing import Any

from tp.config.schema import Context, Finding, setting
from tp.extend.family import ModelShape
from tp.models.faults import override_faults
from tp.models.revisions import NamesModel
from tp.models.shapes import known_config, known_shape


class OverridesModel(NamesModel):
    hf_config_overrides: dict[str, Any] = setting(
        {}, "Changes to the model's config.json, for trainer, sampler and export alike, such as YaRN's."
    )

    def overrides_for(self, name: str) -> dict[str, Any]:
        """Another role with the same model, such as a critic, has them too."""
        return self.hf_config_overrides if name == self.model_name else {}

    def known_shape(self, context: Context) -> ModelShape | None:
        return known_shape(self.model_name, context, self.hf_config_overrides)

    def override_findings(self, context: Context) -> list[Finding]:
        """Raises `InputError` where the model is wrong without them."""
        if not self.hf_config_overrides or known_shape(self.model_name, context) is None:
            return []
        found = known_config(self.model_name, context)
        assert found
        return [Finding("hf_config_overrides", fault) for fault in override_faults(*found, self.hf_config_overrides)]
