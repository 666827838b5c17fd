"""LoRA on a pretrained encoder: shops learn together whether a review is good or bad."""

import itertools

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fl_app import Task

BASE = "sentence-transformers/all-MiniLM-L6-v2"

FORMS = ["The {0} was {1}.", "What a {1} {0}!", "I found this {0} really {1}."]
GOODS = ["kettle", "novel", "jacket", "bicycle", "lamp", "soup", "camera", "sofa"]
KNOWN = [
    ["terrible", "useless", "disappointing", "shoddy", "poor", "horrible"],
    ["great", "lovely", "perfect", "superb", "delightful", "good"],
]
UNSEEN = [["awful", "dreadful", "bad", "worthless"], ["excellent", "wonderful", "nice", "amazing"]]


def reviews(goods, words):
    """Made-up reviews, as `(the model's keyword arguments, label)` pairs."""
    pairs = [
        (form.format(thing, word), label)
        for label, group in enumerate(words)
        for form, thing, word in itertools.product(FORMS, goods, group)
    ]
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokens = tokenizer([text for text, _ in pairs], padding=True, return_tensors="pt")
    return [
        ({name: tensor[row] for name, tensor in tokens.items()}, torch.tensor(label))
        for row, (_, label) in enumerate(pairs)
    ]


class Reviews(Task):
    classes = ("bad", "good")

    def model(self):
        base = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=2)
        lora = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
        return get_peft_model(base, lora)

    def client_data(self, client):
        return reviews(GOODS[client.index :: client.count], KNOWN)

    def server_data(self):
        """Words that no shop has trained on, which only the pretrained weights can know."""
        return reviews(["blender", "hotel"], UNSEEN)

    def loss(self, output, target):
        return super().loss(output.logits, target)

    def metrics(self, output, target):
        return super().metrics(output.logits, target)
