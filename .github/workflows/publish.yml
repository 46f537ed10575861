# Publishes a tagged version to the Comfy Registry. This workflow has never been run.
# It needs the repository variable REGISTRY_PUBLISHER_ID and the secret REGISTRY_ACCESS_TOKEN.
name: Publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  registry:
    runs-on: ubuntu-24.04
    env:
      DO_NOT_TRACK: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Check that the tag is the version
        run: grep --fixed-strings "__version__ = \"${GITHUB_REF_NAME#v}\"" _version.py
      - name: Name the publisher and the repository
        env:
          PUBLISHER: ${{ vars.REGISTRY_PUBLISHER_ID }}
        run: |
          sed -i "s/^PublisherId = \"\"/PublisherId = \"${PUBLISHER:?Set REGISTRY_PUBLISHER_ID}\"/" \
            pyproject.toml
          printf '\n[project.urls]\nRepository = "%s"\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            >>pyproject.toml
      - name: Publish
        env:
          TOKEN: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
        run: |
          python -m pip install comfy-cli==1.23.0
          comfy --skip-prompt node publish --token "${TOKEN:?Set REGISTRY_ACCESS_TOKEN}"
