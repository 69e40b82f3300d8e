"""Puts the demo's target in the local cache if the Hub cannot list its files, and otherwise leaves it to the demo.

A mirror may serve a model's files without their listing. `dflash` needs that for a first download, and transformers
does not.
"""

from huggingface_hub import list_repo_files, model_info
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_pipeline.cli.demo import TARGET


def main() -> None:
    try:
        list_repo_files(TARGET, revision=model_info(TARGET).sha)
    except HfHubHTTPError as error:
        print(f"The Hub cannot list {TARGET}, so this run does not check the demo's own download. {error}")
        AutoTokenizer.from_pretrained(TARGET)
        AutoModelForCausalLM.from_pretrained(TARGET)


if __name__ == "__main__":
    main()
