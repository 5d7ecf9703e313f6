"""Data and a model for huggingface.toml: sorting made-up messages to a clinic by their topic."""

import random

from torch import nn
from transformers import AutoModel, AutoTokenizer

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
OPENINGS = ["A question about", "Please call me about", "I need help with", "Following up on", "Regarding"]
TOPICS = {
    "appointment": ["my visit on Monday", "moving my check-up", "the next free slot", "a missed booking"],
    "billing": ["my last invoice", "a double charge", "the insurance claim", "paying in instalments"],
    "medicine": ["my prescription", "the dose of my tablets", "a refill of insulin", "my antibiotics"],
    "symptoms": ["a lasting cough", "pain in my knee", "a high fever", "feeling dizzy"],
}


def messages():
    """Token ids, topics and senders. The tokeniser is public, so it tells nothing about the senders."""
    texts, topics, senders = [], [], []
    for sender in range(60):
        interests = [random.random() ** 2 for _ in TOPICS]
        for topic in random.choices(list(TOPICS), interests, k=random.randint(3, 15)):
            texts.append(f"{random.choice(OPENINGS)} {random.choice(TOPICS[topic])}")
            topics.append(topic)
            senders.append(sender)
    tokens = AutoTokenizer.from_pretrained(CHECKPOINT)(texts, padding=True, return_tensors="np")
    return tokens["input_ids"], topics, senders


class Classifier(nn.Module):
    """Trains a new head and the biases of the last transformer layer."""

    def __init__(self, num_classes):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(CHECKPOINT).requires_grad_(False)
        for name, parameter in self.encoder.encoder.layer[-1].named_parameters():
            parameter.requires_grad_(name.endswith("bias"))
        self.head = nn.Linear(self.encoder.config.hidden_size, num_classes)

    def forward(self, tokens):
        real = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=real).last_hidden_state
        return self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))
